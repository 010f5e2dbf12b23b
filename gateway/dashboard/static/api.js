import { query } from "./dom.js";

const STORED = "forgeway-key";

export class NotLoggedIn extends Error {}

export async function get(route, parameters = {}, key = localStorage.getItem(STORED)) {
  if (!key || !/^[ -~]+$/.test(key)) throw new NotLoggedIn();
  const answer = await fetch(`api/dashboard/${route}${query(parameters)}`, {
    headers: { authorization: `Bearer ${key}` },
    cache: "no-store",
  }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  if (answer.status === 401) throw new NotLoggedIn();
  if (answer.ok) return answer.json();
  const body = await answer.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The gateway answered ${answer.status}.`);
}

/** Whichever key is given, the browser keeps only the one that reads. */
export async function logIn(key) {
  localStorage.setItem(STORED, (await get("key", {}, key)).key);
}
