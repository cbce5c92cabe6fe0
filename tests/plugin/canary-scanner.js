// Searches files for a word, with Node's own decoders. It shares no code with dsh-erase.

import fs from "node:fs";
import path from "node:path";
import zlib from "node:zlib";

const ZSTD_MAGIC = Buffer.from([0x28, 0xb5, 0x2f, 0xfd]);

/** Returns the text of every zstd frame in `bytes`, or of the zlib stream that they are. */
function decompressBytes(bytes) {
  const decodeOrSkip = (decode, offset) => {
    try {
      return decode(bytes.subarray(offset)).toString();
    } catch {
      return "";
    }
  };
  let text = decodeOrSkip(zlib.inflateSync, 0);
  for (let offset = 0; (offset = bytes.indexOf(ZSTD_MAGIC, offset)) >= 0; offset += 1) {
    text += decodeOrSkip(zlib.zstdDecompressSync, offset);
  }
  return text;
}

/** Concatenates the strings in the JSON `text`, so that the fragments of a stream are adjacent. */
function joinJsonStrings(text) {
  const strings = [];
  try {
    JSON.parse(text, (_, value) => (typeof value === "string" && strings.push(value), value));
  } catch {
    return "";
  }
  return strings.join("");
}

/** Returns `path: start of the line` for each line or file name below `roots` that has `word`. */
export function findWord(word, ...roots) {
  const entries = roots.flatMap((root) =>
    fs.readdirSync(root, { recursive: true, withFileTypes: true }),
  );
  return entries.flatMap((entry) => {
    const filePath = path.join(entry.parentPath, entry.name);
    // A running DSH renames and removes its temporary files.
    const bytes = entry.isFile() && fs.existsSync(filePath) ? fs.readFileSync(filePath) : undefined;
    const text = bytes ? `${bytes.toString("latin1")}\n${decompressBytes(bytes)}` : "";
    return [entry.name, ...text.split("\n")]
      .filter(
        (line) => line.includes(word) || (line[0] === "{" && joinJsonStrings(line).includes(word)),
      )
      .map((line) => `${filePath}: ${line.slice(0, 60)}`);
  });
}
