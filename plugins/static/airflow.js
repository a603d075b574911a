// What the page asks of the Airflow UI around it.

export const base = new URL("..", location.href);

/** The zone that is chosen in Airflow's user menu. */
export function timezone() {
  try {
    const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
    return new Intl.DateTimeFormat("en", { timeZone }).resolvedOptions().timeZone;
  } catch {
    return new Intl.DateTimeFormat().resolvedOptions().timeZone;
  }
}

/** Like 2031-03-31 09:00, as Airflow writes it. */
export function formatTime(moment, timeStyle = "short") {
  return moment.toLocaleString("sv-SE", { timeZone: timezone(), dateStyle: "short", timeStyle });
}

/** Shows one of Airflow's own pages. A link can't, from within its frame. */
export function show(url) {
  if (!window.frameElement) return location.assign(url);
  parent.history.pushState(null, "", url);
  parent.dispatchEvent(new parent.PopStateEvent("popstate"));
}

/** Airflow copies the frame's address into its own on this event, so reloads and bookmarks work. */
export function shareAddress() {
  window.frameElement?.dispatchEvent(new Event("load"));
}

/** The new entry is Airflow's own, because a frame's entries die with the frame. */
export function addToHistory(url) {
  if (!window.frameElement) return history.pushState(null, "", url);
  parent.history.pushState(parent.history.state, "", parent.location.href);
  history.replaceState(null, "", url);
}

/** Our own pages have a second address, which shows them inside Airflow. */
export function framed(url) {
  const { pathname, search, hash } = new URL(url);
  return window.frameElement ? new URL(`plugin/replication${pathname}${search}${hash}`, base) : url;
}

/** The frame itself may not open a tab. */
export function openTab(href) {
  Object.assign(parent.document.createElement("a"), { href, target: "_blank" }).click();
}
