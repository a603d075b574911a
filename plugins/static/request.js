// Requests to the server. A failure has a `status`, and a message that can be shown.

export async function request(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw Object.assign(new Error("Airflow's API server can't be reached."), { status: 0 });
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message = typeof detail === "string" ? detail : `The server answered ${response.status}: see the API server's log.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function send(method, url, body) {
  const headers = { "Content-Type": "application/json", "X-Shotrelay": "1" };
  return (await request(url, { method, headers, body: JSON.stringify(body) })).json();
}
