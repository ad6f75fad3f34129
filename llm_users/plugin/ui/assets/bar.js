/* Keeps the bar with the run's state current, on Locust's page and on ours. */
"use strict";

const Bar = (() => {
  const [bar, title, facts, alarm, stop, done, problem, results] = [
    "llm-bar", "status", "llm-facts", "llm-alarm", "llm-stop", "llm-done", "llm-problem", "llm-results",
  ].map((id) => document.getElementById(id));
  const listeners = [];
  let last = {};
  let timer;

  /* GET, or POST the fields. Gives null where Locust does not answer. */
  async function ask(path, fields) {
    const post = fields && { method: "POST", body: new URLSearchParams(fields) };
    try {
      const response = await fetch(`./llm/${path}`, { ...post, signal: AbortSignal.timeout(20000) });
      if (response.redirected) location.reload(); // The login has run out.
      return await response.json();
    } catch {
      return null;
    }
  }

  function setText(element, text) {
    if (element.textContent !== text) element.textContent = text;
  }

  function show(status) {
    bar.dataset.state = status.problem ? "failed" : status.state;
    setText(title, status.title);
    setText(facts, status.facts.filter(Boolean).join(" · "));
    setText(alarm, status.alarm);
    setText(stop, status.stop ?? "");
    stop.hidden = !status.stop;
    done.style.width = status.done === null ? "" : `${status.done * 100}%`;
    done.classList.toggle("llm-unknown", status.done === null && status.busy);
    setText(problem, status.problem?.text ?? "");
    problem.hidden = !status.problem;
    if (status.results !== last.results) results.innerHTML = status.results; // Our templates escape all text.
    for (const listener of listeners) listener(status, last);
    last = status;
  }

  async function poll() {
    const status = document.hidden && last.state ? last : await ask("status");
    clearTimeout(timer);
    timer = setTimeout(poll, 1000);
    if (status) return show(status);
    bar.dataset.state = "failed";
    setText(title, "no answer from Locust");
    setText(facts, "");
    stop.hidden = true;
  }

  stop.addEventListener("click", async () => {
    stop.disabled = true; // A second stop cuts requests off, which a double click must not do.
    await ask("stop", {});
    await poll();
    setTimeout(() => (stop.disabled = false), 700);
  });

  poll();
  return { element: bar, ask, poll, status: () => last, watch: (listener) => listeners.push(listener) };
})();
