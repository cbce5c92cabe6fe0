// `node .ci/pack-npm.js OUT [BIN]` writes this platform's npm package, which contains the plugin
// and the commands, to directory OUT. The commands come from directory BIN, or a release build.
//
// npm links the native executables directly, so there is no install script and no Node wrapper.

import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";

const sourceDirectory = path.join(import.meta.dirname, "..");
const [outputDirectory, prebuiltDirectory] = process.argv
  .slice(2)
  .map((argument) => path.resolve(argument));
if (!outputDirectory) throw new Error("usage: node .ci/pack-npm.js OUT [BIN]");
if (!prebuiltDirectory)
  execFileSync("cargo", ["build", "--release", "--locked"], {
    cwd: sourceDirectory,
    stdio: "inherit",
  });
const binDirectory = prebuiltDirectory ?? path.join(sourceDirectory, "target", "release");
const { platform, arch } = process;
const commands = fs
  .readdirSync(path.join(sourceDirectory, "bin"))
  .map((file) => path.basename(file, ".rs"));

/** @type {(file: string, value: unknown) => void} */
function writeJson(file, value) {
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, JSON.stringify(value, null, 2));
}

const home = fs.mkdtempSync(path.join(os.tmpdir(), "dsh-npm-"));
try {
  // Package the files that dsh-setup installs, without the configured path to the commands.
  writeJson(path.join(home, "profiles/web/package.json"), { dsh: { profile: { bundles: [] } } });
  execFileSync(path.join(binDirectory, "dsh-setup"), [
    "plugin",
    "--profile",
    "web",
    "--home",
    home,
  ]);
  const getPluginPath = (name = "") => path.join(home, "profiles/web/plugins/dsh-plumbing", name);
  const manifest = JSON.parse(fs.readFileSync(getPluginPath("package.json"), "utf8"));
  const { name, version } = manifest;
  writeJson(getPluginPath("cordis.patch.yml"), [{ insert: [{ id: name, name }] }]);

  const binEntries = commands.map((command) => [
    command,
    `bin/${command}${platform === "win32" ? ".exe" : ""}`,
  ]);
  for (const [, file] of binEntries)
    fs.cpSync(path.join(binDirectory, path.basename(file)), getPluginPath(file));
  for (const entry of ["man", "LICENSE"])
    fs.cpSync(path.join(sourceDirectory, entry), getPluginPath(entry), { recursive: true });
  const platformFields = { os: [platform], cpu: [arch] };
  writeJson(getPluginPath("package.json"), {
    ...manifest,
    ...platformFields,
    bin: Object.fromEntries(binEntries),
    // npm 11 links these pages. npm 12 does not, so its users run `dsh-setup man`.
    man: fs.readdirSync(getPluginPath("man")).map((page) => `man/${page}`),
  });

  execFileSync("npm", ["pack", "--silent"], { cwd: getPluginPath(), shell: platform === "win32" });
  const tarballPath = path.join(outputDirectory, `${name}-${version}-${platform}-${arch}.tgz`);
  fs.cpSync(getPluginPath(`${name}-${version}.tgz`), tarballPath);
  console.log(tarballPath);
} finally {
  fs.rmSync(home, { recursive: true, force: true });
}
