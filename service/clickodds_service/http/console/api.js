// Requests to the service.

import { getElement } from "./dom.js";

const GET_TIMEOUT_MILLISECONDS = 10_000;

/**
 * Send a GET request, or a POST request if `body` is set. Only a POST carries the admin token.
 * Throws an Error with the service's message, whose `cause` is the HTTP status code.
 */
export async function fetchJson(path, body) {
  const token = getElement("token").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  const options = body
    ? { method: "POST", headers, body: JSON.stringify(body) }
    : { signal: AbortSignal.timeout(GET_TIMEOUT_MILLISECONDS) };
  const response = await fetch(path, options);
  if (response.ok) return response.json();
  const content = await response.json().catch(() => ({}));
  throw new Error(content.error ?? `HTTP status ${response.status}`, { cause: response.status });
}
