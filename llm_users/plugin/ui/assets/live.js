/* Keeps the live page's figures current. The history lives on the server, so a reload loses nothing. */
(() => {
  const byId = (id) => document.getElementById(id);
  const [form, input] = [byId("load"), byId("load-value")];
  const WORDS = { llm_rate: ["Requests/s", "Set rate"], user_count: ["Users", "Set users"] };
  let last = {};
  let asking = false;

  function show(state) {
    byId("report").hidden = byId("figures").hidden = state.run === null;
    if (state.run !== last.run) Charts.draw(byId("charts"), []);
    byId("title").textContent = state.title ?? "Live run";
    byId("facts").textContent = state.facts ?? "";
    // These come from our templates, which escape all text.
    for (const part of ["top", "steps", "failures"]) {
      if (state[part] !== last[part]) byId(part).innerHTML = state[part] ?? "";
    }
    Charts.draw(byId("charts"), state.charts ?? []);
    Charts.draw(byId("step-charts"), state.step_charts ?? []);
    last = state;
  }

  Bar.watch(async (status, before) => {
    byId("idle").hidden = status.began || status.busy;
    const name = Object.keys(WORDS).find((each) => each in status.changeable);
    form.hidden = !name;
    if (name && status.changeable[name] !== before.changeable?.[name]) {
      [form.querySelector("label").textContent, form.querySelector("button").textContent] = WORDS[name];
      Object.assign(input, { name, value: status.changeable[name] });
    }
    if (!status.began) return show({ run: null }); // The master may still hold the run before this start.
    if (asking || document.hidden) return;
    asking = true;
    const state = await Bar.ask("state");
    asking = false;
    if (state) show(state);
  });

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const answer = await Bar.ask("load", new FormData(form));
    const textContent = answer ? Object.values(answer.errors).join(" ") : "Locust did not answer.";
    Object.assign(byId("answer"), { textContent, hidden: !textContent });
    Bar.poll();
  });
})();
