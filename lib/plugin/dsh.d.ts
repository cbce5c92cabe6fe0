// The public API of DSH that the plugin uses. Only the type checker reads this file.

import type { IncomingMessage, ServerResponse } from "node:http";

declare global {
  /** The module loader that DSH passes to the client script's factory. */
  const load: (name: string) => any;
}

export interface SessionHeader {
  isSeeded?: boolean;
  id: string;
  parentSession?: string;
  origin?: "subagent";
}

export interface SessionEvent {
  type: string;
  seq: number;
  data: unknown;
  surfaceOp?: "append" | object;
  sourceEventSeqs?: number[];
}

export interface Session {
  header: SessionHeader;
  /** The seq of the next event. */
  seq: number;
  snapshotEvents(): SessionEvent[];
  append(type: string, data: unknown, surface: object): void;
}

export interface Agent {
  id: string;
  status: "idle" | "running";
  session: Session;
  cancel?(cause: { kind: string }): void;
  runMaintenance<T>(job: () => Promise<T>): Promise<T>;
}

export interface Tool {
  name: string;
  description: string;
  parameters: object;
  output: { schema: object; render(args: object, value: unknown): object[] };
  execute(args: Record<string, unknown>, call: { agent: Agent }): Promise<unknown>;
}

export interface SlashCommand {
  name: string;
  description: string;
  input: { hint: string };
  handler(call: {
    agent: Agent;
    rawInput: string;
  }): Promise<{ kind: "success" | "error"; text: string }>;
}

export interface Route {
  kind: "exact";
  path: string;
  handler(request: IncomingMessage, response: ServerResponse): Promise<void>;
}

export interface Context {
  agents: { get(id: string): Agent | undefined; list(): Agent[] };
  sessions: { flush(session: Session): Promise<unknown> };
  sessionPersistence: { locate(header: SessionHeader): { path: string } };
  sessionProjections: { register(definition: object): void };
  commands: { register(command: SlashCommand): () => void };
  tools: { register(tool: Tool): void };
  webServer: { register(route: Route): () => void };
  connection: {
    admit?(request: IncomingMessage): {
      peer?: { principal?: { kind: string } };
      rejection?: number;
    };
    requestRejection?(request: IncomingMessage): number | undefined;
  };
  logger: { warn(message: string): void };
  dshHomePath(...segments: string[]): string;
  on(event: "agent/created", listener: (event: { agent: Agent; source: string }) => unknown): void;
  on(event: "agent/status", listener: (event: { status: string }) => void): void;
  on(
    event: "agent/pre-step",
    listener: (event: { agent: Agent }, next: () => unknown) => unknown,
    options: { prepend: boolean },
  ): void;
  on(
    event: "llm/stream",
    listener: (request: { sessionId?: string }, next: () => unknown) => unknown,
  ): void;
  emit(event: string, ...args: unknown[]): void;
  /** Returns an optional service, whose methods must be probed. */
  get(service: string): any;
  effect(setup: () => unknown): void;
  inject(services: string[], setup: (ctx: Context) => void): void;
}
