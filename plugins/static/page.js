// Fetches the content that the address names, and keeps it fresh.
import { press, submit } from "./actions.js";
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
  // On a narrow screen a row becomes a block, and each cell shows its column's heading.
  for (const table of content.querySelectorAll("table.stack")) {
    const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("tr:not(.below) > td")) cell.dataset.label = headings[cell.cellIndex];
  }
  drawAll();
}

/** A refresh keeps what is unfolded, scrolled and focused. */
function replace(html, keeping) {
  const all = (selector) => [...content.querySelectorAll(selector)];
  const unfolded = new Map(all("details").map((one) => [one.id, one.open]));
  const scrolled = all(".scroll").map((one) => one.scrollLeft);
  const identity = (one) => [one.tagName, one.href, one.dataset.action, one.dataset.values, one.closest("details")?.id].join();
  const [focused, hadFocus] = [identity(document.activeElement), content.contains(document.activeElement)];
  // The server has escaped it.
  content.innerHTML = html;
  decorate();
  if (!keeping) return;
  for (const one of all("details")) one.open = unfolded.get(one.id) ?? one.open;
  all(".scroll").forEach((one, index) => (one.scrollLeft = scrolled[index] ?? 0));
  if (hadFocus) (all("a, button, summary").find((one) => identity(one) === focused) ?? content).focus({ preventScroll: true });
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
  const seconds = content.querySelector("[data-refresh]")?.dataset.refresh ?? USUAL_REFRESH_SECONDS;
  if (seconds !== "never") refreshIn(seconds);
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
  if (target?.matches("details")) target.open = true;
  if (target) target.scrollIntoView({ block: "nearest" });
  else if (!stay) scrollTo(0, 0);
}

function go(address, stay) {
  const { href } = new URL(address, location.href);
  if (href !== location.href) airflow.addToHistory(href);
  if (content.contains(document.activeElement)) content.focus({ preventScroll: true });
  arrive(stay);
}

function followLink(event) {
  const link = event.target.closest("a[href]:not([download])");
  if (!link || event.button > 1) return;
  event.preventDefault();
  const isOurs = link.href.startsWith(home.href) && !link.target;
  if (link.target || event.button || event.ctrlKey || event.metaKey || event.shiftKey) airflow.openTab(isOurs ? airflow.framed(link.href) : link.href);
  else if (isOurs) go(link.href, "stay" in link.dataset);
  else airflow.show(link.href);
}

/** The address names the file that was unfolded last. */
function noteUnfolded(file) {
  if (file.open && location.hash !== `#${file.id}`) return;
  history.replaceState(null, "", file.open ? location.pathname + location.search : `#${file.id}`);
  airflow.shareAddress();
}

document.addEventListener("auxclick", followLink);
document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-action]");
  const summary = event.target.closest(".file > summary");
  if (button) press(button);
  else if (summary) noteUnfolded(summary.parentElement);
  else followLink(event);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.closest("dialog")) return;
  if (form.dataset.action) return submit(event, form.dataset.action, JSON.parse(form.dataset.values));
  event.preventDefault();
  const given = [...new FormData(form)].filter(([, value]) => value);
  go(`${form.action}?${new URLSearchParams(given)}`);
});

content.addEventListener("change", (event) => event.target.matches("select") && event.target.form.requestSubmit());
addEventListener("popstate", () => arrive(true));
addEventListener("acted", ({ detail }) => (detail ? go(detail) : load()));
addEventListener("themechange", decorate);
arrive();
