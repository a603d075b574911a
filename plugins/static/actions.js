// Buttons and forms. A button whose action has a dialog asks first.
import * as airflow from "./airflow.js";
import { send } from "./request.js";

const toast = document.getElementById("toast");
let toastTimer;

function say(message, tone) {
  Object.assign(toast, { textContent: message, className: tone, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), tone === "bad" ? 20_000 : 8_000);
}

async function call({ method, path, body, purpose }) {
  try {
    return await send(method, new URL(`api/v2/dags/${path}`, airflow.base), body);
  } catch (error) {
    throw new Error(`Airflow didn't ${purpose}: ${error.message}`);
  }
}

async function perform(action, values) {
  const { message, calls, follow } = await send("POST", `actions/${action}`, values);
  let last, next;
  try {
    for (const one of calls) last = await call(one);
    if (follow) next = `run?${new URLSearchParams({ dag: last.dag_id, run: last.dag_run_id })}`;
    else say(message, "good");
  } finally {
    // A form that failed must keep what was typed.
    if (next || !follow) dispatchEvent(new CustomEvent("acted", { detail: next }));
  }
}

function typedIn(form, submitter) {
  const typed = new FormData(form, submitter);
  const lists = [...form.querySelectorAll("[data-list]")].map(({ name }) => [name, typed.getAll(name)]);
  return { ...Object.fromEntries(typed), ...Object.fromEntries(lists), timezone: airflow.timezone() };
}

/** Returns whether it worked. If not, the form says why. */
export async function submit(event, action, values) {
  event.preventDefault();
  const form = event.target;
  const typed = typedIn(form, event.submitter);
  if (form.ariaBusy) return false;
  form.ariaBusy = true;
  const failure = await perform(action, { ...values, ...typed }).catch((error) => error);
  form.querySelector(".error").textContent = failure?.message ?? "";
  form.ariaBusy = null;
  return !failure;
}

function fill(form, { choices, ...values }) {
  form.reset();
  for (const [name, value] of Object.entries(values)) {
    if (form.elements[name]) form.elements[name].value = value;
  }
  const fieldset = form.querySelector("[data-choices]");
  fieldset?.lastChild.replaceChildren(
    ...choices.map((value) => {
      const box = Object.assign(document.createElement("input"), { type: "checkbox", name: fieldset.dataset.choices, value, checked: true });
      const label = Object.assign(document.createElement("label"), { className: "check" });
      box.dataset.list = "";
      label.append(box, value);
      return label;
    }),
  );
}

function ask(dialog, action, values, lines) {
  const form = dialog.querySelector("form");
  fill(form, values);
  form.querySelector(".error").textContent = "";
  form.querySelector("[data-subject]")?.replaceChildren(lines.join("\n"));
  form.querySelector("[data-close]").onclick = () => dialog.close();
  form.onsubmit = async (event) => (await submit(event, action, values)) && dialog.close();
  dialog.showModal();
}

export async function press(button) {
  const { action, subject } = button.dataset;
  const values = JSON.parse(button.dataset.values);
  const dialog = document.querySelector(`dialog#${button.dataset.dialog ?? action}`);
  if (dialog) return ask(dialog, action, values, JSON.parse(subject));
  if (button.ariaBusy) return;
  // Not disabled, which would take the keyboard's focus away.
  button.ariaBusy = true;
  await perform(action, values).catch((failure) => say(failure.message, "bad"));
  button.ariaBusy = null;
}
