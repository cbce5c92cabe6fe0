// A client of the plugin's channel, for requests that the tests send without a command.

import assert from "node:assert/strict";
import fs from "node:fs";
import net from "node:net";
import path from "node:path";
import readline from "node:readline";

export const getHostsDirectory = (dsh) => path.join(dsh.home, "dsh-plumbing/hosts");

export function connectChannel(dsh) {
  const directory = getHostsDirectory(dsh);
  const addressFile = fs.readdirSync(directory).find((name) => name.endsWith(".json"));
  const { socket: socketPath } = JSON.parse(fs.readFileSync(path.join(directory, addressFile)));
  assert.equal(fs.statSync(path.dirname(socketPath)).mode & 0o777, 0o700);
  const socket = net.connect(socketPath).on("error", () => {});
  const replies = readline.createInterface({ input: socket })[Symbol.asyncIterator]();
  const sendRequest = async (request) => {
    socket.write(`${JSON.stringify(request)}\n`);
    return JSON.parse((await replies.next()).value);
  };
  return { socket, sendRequest };
}

/** Opens `sessionId`, or by default the home, and proves write access. Returns the last reply. */
export async function proveWriteAccess(dsh, sendRequest, sessionId) {
  const target = sessionId ? { session: sessionId } : { home: true };
  const { challenge } = await sendRequest({ op: "open", protocol: 2, ...target });
  const directory = sessionId
    ? path.dirname(dsh.readSessionRecord(sessionId).log)
    : getHostsDirectory(dsh);
  fs.writeFileSync(path.join(directory, challenge), "");
  const reply = await sendRequest({ op: "prove" });
  fs.rmSync(path.join(directory, challenge));
  return reply;
}

/** Sends `request` on a new connection that is authorized for `sessionId`, or for the home. */
export async function sendAuthorizedRequest(dsh, request, sessionId) {
  const { socket, sendRequest } = connectChannel(dsh);
  try {
    await proveWriteAccess(dsh, sendRequest, sessionId);
    return await sendRequest(request);
  } finally {
    await new Promise((resolve) => socket.end().once("close", resolve));
  }
}
