// A DSH plugin that starts DSH's own workspace or schedule service on each of many stored files.
// `config.input` is a JSON array of `[unit name, file content]`. `config.output` receives, for
// each, `null` if the service started and otherwise its error message.
import fs from "node:fs";
import path from "node:path";

export const name = "registry-judge";
export const inject = ["loader", "storageDomain", "sessionPersistence"];

export function apply(ctx, config) {
  const storageDirectory = path.join(process.env.DSH_HOME, "storages");

  // The schedule service needs it only to deliver a task that is due.
  ctx.provide("sessionController", {});

  async function judgeFile(unitName, content) {
    fs.writeFileSync(path.join(storageDirectory, `${unitName}.json`), content);
    const { default: Service } = await ctx.loader.import(`@deepseek-ai/dsh-${unitName}`);
    const fiber = ctx.plugin(Service, {});
    try {
      await fiber.await();
      await (unitName === "workspace"
        ? ctx.get("workspaceRegistry").list()
        : ctx.get("schedule").catalog());
      return null;
    } catch (error) {
      return [error.message, error.cause?.message].filter(Boolean).join(": ");
    } finally {
      await fiber.dispose();
    }
  }

  async function judgeFiles() {
    const verdicts = [];
    fs.mkdirSync(storageDirectory, { recursive: true });
    for (const [unitName, content] of JSON.parse(fs.readFileSync(config.input, "utf8"))) {
      verdicts.push(await judgeFile(unitName, content));
    }
    return verdicts;
  }

  judgeFiles()
    .catch((error) => error.stack)
    .then((result) => {
      fs.writeFileSync(`${config.output}.tmp`, JSON.stringify(result));
      fs.renameSync(`${config.output}.tmp`, config.output);
    });
}
