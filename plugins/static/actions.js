// Buttons. One whose action has a dialog of that name asks first.
import * as airflow from "./airflow.js";
import { post } from "./request.js";

const toast = document.getElementById("toast");
let toastTimer;

function say(message, tone) {
  Object.assign(toast, { textContent: message, className: tone, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), tone === "bad" ? 15_000 : 6_000);
}

async function trigger({ dag_id, conf }) {
  const dag = `dags/${encodeURIComponent(dag_id)}`;
  try {
    const run = await post(new URL(`api/v2/${dag}/dagRuns`, airflow.base), { logical_date: null, conf });
    return new URL(`${dag}/runs/${encodeURIComponent(run.dag_run_id)}`, airflow.base);
  } catch (error) {
    throw new Error(`Airflow didn't start ${dag_id}: ${error.message}`);
  }
}

async function perform(action, values) {
  const { message, runs } = await post(`actions/${action}`, values);
  dispatchEvent(new Event("acted"));
  const started = await Promise.all(runs.map(trigger));
  if (action === "backfill") return airflow.show(started[0]);
  say([message, ...runs.map((run) => `Started ${run.dag_id}.`)].join(" "), "good");
}

function fill(form, { sites, to, ...values }) {
  form.reset();
  for (const [name, value] of Object.entries(values)) {
    if (form.elements[name]) form.elements[name].value = value;
  }
  form.querySelector("[data-sites] div")?.replaceChildren(
    ...sites.map((site) => {
      const box = { type: "checkbox", name: "to", value: site, checked: to.includes(site) || sites.length === 1 };
      const label = Object.assign(document.createElement("label"), { className: "check" });
      label.append(Object.assign(document.createElement("input"), box), site);
      return label;
    }),
  );
}

function ask(dialog, values, subject) {
  const form = dialog.querySelector("form");
  const error = form.querySelector(".error");
  const submit = form.querySelector("button.solid");
  fill(form, values);
  error.textContent = "";
  form.querySelector("[data-subject]").textContent = subject;
  form.querySelector("[data-close]").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const typed = new FormData(form);
    submit.disabled = true;
    try {
      await perform(dialog.id, { ...values, ...Object.fromEntries(typed), to: typed.getAll("to"), timezone: airflow.timezone() });
      dialog.close();
    } catch (failure) {
      error.textContent = failure.message;
    }
    submit.disabled = false;
  };
  dialog.showModal();
}

export async function press(button) {
  const { action, subject } = button.dataset;
  const values = JSON.parse(button.dataset.values);
  const dialog = document.querySelector(`dialog#${action}`);
  if (dialog) return ask(dialog, values, subject);
  button.disabled = true;
  await perform(action, values).catch((failure) => say(failure.message, "bad"));
  button.disabled = false;
}
