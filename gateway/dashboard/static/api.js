import { query } from "./dom.js";

const STORED = "forgeway-key";
// A request to a machine that has vanished never ends by itself, and the next one would never be made.
const TIMEOUT_SECONDS = 15;
const LONGER_TIMEOUTS = { episode: 120, search: 120, message: 60, tokens: 60 };

export class NotLoggedIn extends Error {}

export async function get(route, parameters = {}, key = localStorage.getItem(STORED)) {
  if (!key || !/^[ -~]+$/.test(key)) throw new NotLoggedIn();
  const noAnswer = () => {
    throw new Error("The gateway does not answer.");
  };
  const answer = await fetch(`api/dashboard/${route}${query(parameters)}`, {
    headers: { authorization: `Bearer ${key}` },
    cache: "no-store",
    signal: AbortSignal.timeout(1000 * (LONGER_TIMEOUTS[route] ?? TIMEOUT_SECONDS)),
  }).catch(noAnswer);
  if (answer.status === 401) throw new NotLoggedIn();
  if (answer.ok) return answer.json().catch(noAnswer);
  const body = await answer.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The gateway answered ${answer.status}.`);
}

/** Whichever key is given, the browser keeps only the one that reads. */
export async function logIn(key) {
  localStorage.setItem(STORED, (await get("key", {}, key)).key);
}
