// A DSH plugin that evaluates one async function body per connection, with `ctx` and `argument`.
// It listens on loopback, because a Linux process cannot open Wine's named pipes.
import net from "node:net";
import readline from "node:readline";

export const name = "evaluator";
export const inject = ["agents", "sessionQuery", "sessions"];

const AsyncFunction = (async () => {}).constructor;

export function apply(ctx) {
  const server = net.createServer((socket) => {
    readline.createInterface({ input: socket }).once("line", async (line) => {
      const [token, body, argument] = JSON.parse(line);
      if (token !== process.env.DSH_TEST_TOKEN) return socket.destroy();
      const response = await new AsyncFunction("ctx", "argument", body)(ctx, argument).then(
        (value) => ({ value: value ?? null }),
        (error) => ({ error: error.message }),
      );
      socket.end(JSON.stringify(response));
    });
  });
  server.listen(0, "127.0.0.1", () => console.log(`evaluator port: ${server.address().port}`));
  ctx.effect(() => () => server.close());
}
