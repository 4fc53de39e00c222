// An agent on the Vercel AI SDK's default OpenAI provider: `node vercel_agent.mjs BASE_URL generate|stream`.
// It prints the calls that its tools got, and its answer.

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, mode] = process.argv.slice(2);
const calls = [];
const recorded = (name, shape) =>
  tool({
    inputSchema: z.object(shape),
    strict: true,
    execute: async (input) => {
      calls.push([name, input]);
      return "cut in an emoji: 🦀".slice(0, -1);
    },
  });

const options = {
  model: createOpenAI({ baseURL, apiKey: "none" })("reciter"),
  prompt: "Write the note.",
  maxRetries: 0,
  stopWhen: stepCountIs(6),
  tools: {
    read: recorded("read", { path: z.string().startsWith("notes/"), limit: z.number().int().optional() }),
    write: recorded("write", { to: z.email(), text: z.string().max(200), sizes: z.record(z.string(), z.number()) }),
  },
};
const result = mode === "stream" ? streamText(options) : await generateText(options);
const text = await result.text;
console.log(JSON.stringify({ calls, text }));
