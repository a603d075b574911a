// Fetches the content that the address names, and keeps it fresh.
import { press } from "./actions.js";
import * as airflow from "./airflow.js";
import { drawAll } from "./plots.js";
import { request } from "./request.js";

const USUAL_REFRESH_SECONDS = 30;
const RETRY_SECONDS = 5;
const SLOW_MILLISECONDS = 300;
const FAULTS = {
  0: "Airflow doesn't answer.",
  400: "This address is wrong.",
  401: "You are logged out.",
  403: "You may not see this.",
  404: "There is nothing here.",
  503: "The catalog doesn't answer.",
};

const [content, loading, fault, updated, q] = ["content", "loading", "fault", "updated", "q"].map((id) => document.getElementById(id));
const home = new URL(".", location.href);
const pageName = () => location.pathname.slice(home.pathname.length);
let pending, timer, shown, shownAt;

function decorate() {
  for (const time of content.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    time.title = `${airflow.formatTime(moment, "medium")} ${airflow.timezone()}`;
    if ("exact" in time.dataset) time.textContent = airflow.formatTime(moment);
  }
  drawAll();
}

/** A refresh keeps what is unfolded, scrolled and focused. */
function replace(html, keeping) {
  const all = (selector) => [...content.querySelectorAll(selector)];
  const unfolded = new Map(all("details").map((one) => [one.id, one.open]));
  const scrolled = all(".scroll").map((one) => one.scrollLeft);
  const focused = document.activeElement.outerHTML;
  // The server has escaped it.
  content.innerHTML = html;
  decorate();
  if (!keeping) return;
  for (const one of all("details")) one.open = unfolded.get(one.id) ?? one.open;
  all(".scroll").forEach((one, index) => (one.scrollLeft = scrolled[index] ?? 0));
  all("a, button, summary").find((one) => one.outerHTML === focused)?.focus({ preventScroll: true });
}

function report(error, temporary) {
  const kept = content.hasChildNodes() ? ` What is shown is from ${airflow.formatTime(shownAt, "medium")}.` : "";
  const advice = error.status === 401 ? " Reload the page to log in." : temporary ? " This page keeps trying." : "";
  fault.firstChild.textContent = FAULTS[error.status] ?? "The page failed.";
  fault.lastChild.textContent = error.message.replace(/\.?$/, ".") + advice + kept;
}

function isInUse() {
  const typing = content.contains(document.activeElement) && document.activeElement.matches("input, select");
  return document.hidden || typing || document.querySelector("dialog[open]") || !getSelection().isCollapsed;
}

function refreshIn(seconds) {
  timer = setTimeout(() => (isInUse() ? refreshIn(1) : load()), 1000 * seconds);
}

async function load() {
  clearTimeout(timer);
  pending?.abort();
  pending = new AbortController();
  const address = `parts/${pageName()}${location.search}`;
  const same = address === shown;
  const slow = setTimeout(() => {
    if (same) updated.textContent = "Waiting for the catalog…";
    else [content.hidden, loading.hidden] = [true, false];
  }, SLOW_MILLISECONDS);
  let html, error;
  try {
    html = await (await request(address, { signal: pending.signal })).text();
  } catch (failure) {
    if (failure.name === "AbortError") return;
    error = failure;
  } finally {
    clearTimeout(slow);
  }
  [shown, content.hidden, loading.hidden, fault.hidden] = [address, false, true, !error];
  content.classList.toggle("outdated", Boolean(error));
  if (error) {
    const temporary = !(error.status >= 400 && error.status < 500);
    if (!same) replace("", false);
    report(error, temporary);
    updated.textContent = "";
    if (temporary) refreshIn(RETRY_SECONDS);
    return;
  }
  replace(html, same);
  shownAt = new Date();
  updated.textContent = `Updated ${airflow.formatTime(shownAt, "medium").slice(11)}`;
  refreshIn(content.querySelector("[data-refresh]")?.dataset.refresh ?? USUAL_REFRESH_SECONDS);
}

async function arrive(stay) {
  document.querySelector("dialog[open]")?.close();
  for (const tab of document.querySelectorAll(".top nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === pageName() ? "page" : null;
  }
  q.value = new URLSearchParams(location.search).get("q") ?? "";
  airflow.shareAddress();
  await load();
  const target = document.getElementById(location.hash.slice(1));
  if (target) target.scrollIntoView();
  else if (!stay) scrollTo(0, 0);
}

function go(url, stay) {
  if (url !== location.href) history.pushState(null, "", url);
  arrive(stay);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-action]");
  if (button) return press(button);
  const link = event.target.closest("a[href]:not([download])");
  if (!link || (!window.frameElement && (event.ctrlKey || event.metaKey || event.shiftKey))) return;
  event.preventDefault();
  if (link.href.startsWith(home.href)) go(link.href, "stay" in link.dataset);
  else airflow.show(link.href);
});

document.addEventListener("submit", (event) => {
  if (event.target.closest("dialog")) return;
  event.preventDefault();
  const given = [...new FormData(event.target)].filter(([, value]) => value);
  go(`${event.target.action}?${new URLSearchParams(given)}`);
});

content.addEventListener("change", (event) => event.target.matches("select") && event.target.form.requestSubmit());
addEventListener("popstate", () => arrive(true));
addEventListener("acted", load);
addEventListener("themechange", decorate);
arrive();
