// How old the data on screen is. It is judged by the clock, so a gateway that hangs shows as surely as one that refuses.

import { duration, h, put } from "./dom.js";

const PATIENCE_SECONDS = 5;
const age = document.querySelector("#age");
const trouble = document.querySelector("#trouble");

export const freshness = {
  /** When the data on screen was last known to be current; null if none is on screen. */
  currentAt: null,
  /** When the request that is still unanswered was made, or null. */
  askedAt: null,
  /** Why the last request failed, or null. */
  error: null,
  /** If the gateway has newer data, the function that shows it. */
  reload: null,
};

const ageText = h("span");
const reloadButton = h("button", { hidden: "", onclick: () => freshness.reload() }, "Show newer");
put(age, ageText, reloadButton);

export function setFreshness(changes) {
  Object.assign(freshness, changes);
  const { currentAt, askedAt, error, reload } = freshness;
  const hangs = askedAt !== null && Date.now() - askedAt > PATIENCE_SECONDS * 1000;
  const problem = error?.message ?? (hangs ? "The gateway does not answer." : null);
  const warning = currentAt === null ? "Still trying." : `What you see is from ${new Date(currentAt).toLocaleTimeString()}; trying again.`;
  const text = problem ? `${problem} ${warning}` : "";
  // A screen reader would read an alert again each time that it is set.
  if (trouble.textContent !== text) trouble.textContent = text;
  trouble.hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
  ageText.textContent = currentAt === null ? "" : `${duration(currentAt)} old`;
  age.className = currentAt === null ? "" : reload ? "behind" : "current";
  reloadButton.hidden = !reload;
}

setInterval(() => setFreshness({}), 1000);
