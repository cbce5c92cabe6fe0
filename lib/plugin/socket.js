// The channel's socket, and the address file by which the commands find it.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs/promises";
import net from "node:net";
import os from "node:os";
import path from "node:path";

/** @typedef {import("./dsh.js").Context} Context */

const MAX_SOCKET_PATH_BYTES = 100;

/** @param {Context} ctx */
export const getHostsDirectory = (ctx) => ctx.dshHomePath("dsh-plumbing", "hosts");

/**
 * Listens on a new socket, and publishes its path in an address file in `dsh-plumbing/hosts`.
 * @param {Context} ctx
 * @param {(socket: net.Socket) => void} onConnection
 * @returns {Promise<string>} the socket's path
 */
export async function serveSocket(ctx, onConnection) {
  const directory = getHostsDirectory(ctx);
  await fs.mkdir(directory, { recursive: true, mode: 0o700 });
  await removeStaleAddresses(directory);

  const hostId = randomUUID().slice(0, 8);
  const addressPath = path.join(directory, `${hostId}.json`);
  const { socketPath, tempDirectories } = await chooseSocketPath(directory, hostId);
  const server = net.createServer(onConnection);
  ctx.effect(() => async () => {
    server.close();
    const createdPaths = [addressPath, ...tempDirectories];
    await Promise.all(
      createdPaths.map((createdPath) => fs.rm(createdPath, { force: true, recursive: true })),
    );
  });
  await once(server.listen(socketPath).unref(), "listening");
  await fs.writeFile(addressPath, JSON.stringify({ socket: socketPath }), { mode: 0o600 });
  return socketPath;
}

/**
 * Returns a socket path in `directory`, where a sandboxed process cannot replace the socket. Falls
 * back to a temporary directory if that path exceeds `MAX_SOCKET_PATH_BYTES`.
 * @param {string} directory
 * @param {string} hostId
 * @returns {Promise<{ socketPath: string, tempDirectories: string[] }>}
 */
async function chooseSocketPath(directory, hostId) {
  if (process.platform === "win32") {
    return { socketPath: `\\\\.\\pipe\\dsh-${randomUUID()}`, tempDirectories: [] };
  }
  const socketPath = path.join(directory, `${hostId}.sock`);
  if (Buffer.byteLength(socketPath) <= MAX_SOCKET_PATH_BYTES) {
    return { socketPath, tempDirectories: [] };
  }
  const tempDirectory = await fs.mkdtemp(path.join(os.tmpdir(), "dsh-plumbing-"));
  return { socketPath: path.join(tempDirectory, "host.sock"), tempDirectories: [tempDirectory] };
}

/**
 * Removes the address file and socket of each host in `directory` that accepts no connection.
 * @param {string} directory
 */
async function removeStaleAddresses(directory) {
  for (const fileName of (await fs.readdir(directory)).filter((name) => name.endsWith(".json"))) {
    const addressPath = path.join(directory, fileName);
    try {
      const socket = net.connect(JSON.parse(await fs.readFile(addressPath, "utf8")).socket);
      await once(socket, "connect");
      socket.destroy();
    } catch (error) {
      // Another host may still be writing an address file that does not parse.
      if (error instanceof SyntaxError) continue;
      const stalePaths = [addressPath, addressPath.replace(/json$/, "sock")];
      await Promise.all(stalePaths.map((stalePath) => fs.rm(stalePath, { force: true })));
    }
  }
}
