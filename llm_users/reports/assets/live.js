/* Keeps the live page current. The history lives on the server, so a reload loses nothing. */
"use strict";

(() => {
  const byId = (id) => document.getElementById(id);
  let last = {};
  let answerTimer;

  function setStatus(text, tone) {
    Object.assign(byId("status"), { textContent: text, className: `badge ${tone}` });
  }

  function show(state) {
    const idle = state.run === null;
    if (state.run !== last.run) Charts.draw(byId("charts"), []);
    setStatus(idle ? "idle" : state.running ? "running" : "ended", state.running ? "good" : "");
    byId("title").textContent = state.title ?? "Live run";
    byId("facts").textContent = state.facts ?? "";
    byId("idle").hidden = !idle;
    byId("report").hidden = byId("note").hidden = idle;
    byId("rate").hidden = state.rate == null;
    if (state.rate !== last.rate && document.activeElement !== byId("rate-value")) {
      byId("rate-value").value = state.rate ?? "";
    }
    // These two come from the report's own templates, which escape all text.
    for (const part of ["top", "failures"]) {
      if (state[part] !== last[part]) byId(part).innerHTML = state[part] ?? "";
    }
    Charts.draw(byId("charts"), state.charts ?? []);
    last = state;
  }

  async function ask(path, options) {
    const response = await fetch(path, { ...options, signal: AbortSignal.timeout(10000) });
    if (response.redirected) location.reload(); // the login has run out
    return response;
  }

  async function poll() {
    const state = await ask("state").then((response) => response.json()).catch(() => null);
    setTimeout(whenVisible, 1000);
    if (state) show(state);
    else setStatus("no answer from Locust", "bad");
  }

  function whenVisible() {
    if (document.hidden) document.addEventListener("visibilitychange", whenVisible, { once: true });
    else poll();
  }

  byId("rate").addEventListener("submit", async (event) => {
    event.preventDefault();
    const body = new URLSearchParams(new FormData(event.target));
    const response = await ask("rate", { method: "POST", body }).catch(() => null);
    const textContent = response ? await response.text() : "Locust did not answer.";
    Object.assign(byId("answer"), { textContent, className: `verdict ${response?.ok ? "good" : "bad"}`, hidden: false });
    clearTimeout(answerTimer);
    answerTimer = setTimeout(() => (byId("answer").hidden = true), response?.ok ? 3000 : 10000);
  });

  poll();
})();
