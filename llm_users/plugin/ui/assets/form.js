/* Puts our fields into Locust's forms, in place of its users, ramp-up, host and run time.
   The master holds what was typed in any tab, and says what each field shows, whether it is offered, and what
   is wrong. A tab holds only the edits that the master has not yet answered.
   Locust's own button still posts the form, with its class picker and custom parameters.
   LOCUST holds the names in Locust's page, from locust_compat.py. */
(() => {
  const byId = (id) => document.getElementById(id);
  const [panel, outcome] = [byId("llm-panel"), byId("llm-outcome")];
  const TAB = String(Math.random());
  let onStatus = () => {};

  // Locust would show these a second time, as custom parameters.
  const custom = window[LOCUST.args]?.extra_options ?? {};
  for (const name of Object.keys(custom)) if (name.startsWith("llm_")) delete custom[name];

  /* Gives our fields' boxes by name, after putting the template's parts into the form. */
  function insert(form, template) {
    const [fields, foot] = byId(template).content.cloneNode(true).children;
    const boxOf = (input) => input.closest(`.${LOCUST.fieldBox}-root`) ?? input;
    const place = boxOf(form.elements[LOCUST.users]);
    for (const name of [LOCUST.users, LOCUST.spawnRate, "host", LOCUST.runTime]) {
      const input = form.elements[name];
      if (input) boxOf(input).style.display = "none";
      input?.remove();
    }
    place.before(fields);
    if (foot) form.querySelector("[type=submit]").before(foot);
    return Object.fromEntries([...form.querySelectorAll("[data-field]")].map((box) => [box.dataset.field, box]));
  }

  const inputOf = (box) => box.querySelector("input, select, output");

  function showErrors(form, boxes, errors) {
    for (const [name, box] of Object.entries(boxes)) {
      const error = box.querySelector(".llm-error");
      if (error.textContent !== (errors[name] ?? "")) error.textContent = errors[name] ?? "";
      inputOf(box).setAttribute("aria-invalid", name in errors);
      if (name in errors) box.closest("details")?.setAttribute("open", "");
    }
    const general = form.querySelector("[data-general]");
    const homeless = Object.keys(errors).filter((name) => !boxes[name] || boxes[name].hidden);
    general.textContent = homeless.map((name) => errors[name]).join(" ");
    general.hidden = !homeless.length;
  }

  function goToError(form) {
    const first = form.querySelector("[data-field]:not([hidden]) [aria-invalid=true], [data-general]:not([hidden])");
    first?.scrollIntoView({ block: "center" });
    first?.focus({ preventScroll: true });
  }

  /* Locust gets the submission only once `accept` has found nothing wrong. */
  function beforeSubmit(form, accept) {
    let accepted = false;
    form.addEventListener("submit", async (event) => {
      if (accepted) return;
      event.preventDefault();
      event.stopPropagation();
      if (!(await accept())) return goToError(form);
      accepted = true;
      form.requestSubmit();
      accepted = false;
      setTimeout(Bar.poll, 200);
    });
  }

  async function startForm(form) {
    const boxes = insert(form, "llm-start-form");
    const picker = form.parentElement.querySelector("table");
    const picks = () => ({
      shape_class: form.elements[LOCUST.shape]?.value ?? "",
      picked: [...(picker?.querySelectorAll("tbody tr:has(:checked)") ?? [])].map((row) => row.cells[1].textContent).join(" "),
    });
    let view, pause, saving, submitted = false, failure = null;
    let edits = {}; // By field: its text, or null to reset it.
    let halfTyped = null; // Half a value is no error, until its field is left.
    form.elements.llmTab.value = TAB;

    function errors() {
      // A field that nobody has touched yet is not wrong until Start.
      const due = ([name]) => name !== halfTyped && (submitted || name in view.typed || view.values[name] !== "");
      const own = Object.fromEntries(Object.entries(view.errors).filter(due));
      return { ...(failure && { [failure.field]: failure.text }), ...own };
    }

    function show() {
      const choice = edits.llm_load ?? view.values.llm_load;
      form.elements.llmLoad.value = choice;
      for (const option of form.querySelectorAll("[data-choice]")) {
        const label = view.choices.llm_load[option.dataset.choice];
        const shared = view.offered.includes("user_count") && option.dataset.choice === "users"; // with a shape
        option.hidden = !label && !shared;
        option.querySelector("label").hidden = option.querySelector("input").disabled = !label;
        option.querySelector("b").textContent = label ?? "";
        option.querySelector("input").checked = option.dataset.choice === choice;
      }
      for (const [name, box] of Object.entries(boxes)) showField(name, box);
      for (const note of form.querySelectorAll("[data-note]")) note.textContent = view.notes[note.dataset.note] ?? "";
      for (const more of form.querySelectorAll(".llm-form details")) {
        const shown = [...more.querySelectorAll("[data-field]:not([hidden])")].map((box) => box.dataset.field);
        more.hidden = !shown.length;
        more.open ||= shown.some((name) => name in view.typed || view.notable.includes(name));
      }
      showErrors(form, boxes, errors());
      form.querySelector("[data-note=plan]").textContent ||= "Not ready to start: see the marked fields.";
    }

    function showField(name, box) {
      const input = inputOf(box);
      const value = edits[name] ?? view.values[name];
      const always = ["llm_config", "llm_key"].includes(name) && "llm_config" in view.choices;
      const load = box.closest("[data-choice]")?.dataset.choice;
      const otherLoad = load && load !== view.values.llm_load && load !== "search";
      box.hidden = !(view.offered.includes(name) || always || otherLoad);
      if (name === "llm_key") return (input.value = view.notes.llm_key ?? "");
      const options = Object.entries(view.choices[name] ?? {});
      if (options.length && input.dataset.options !== String(options)) {
        input.dataset.options = options;
        input.replaceChildren(...options.map(([each, label]) => new Option(label, each)));
      }
      if (input.type === "checkbox") input.checked = value === "true";
      else if (input.value.trim() !== value.trim()) input.value = value;
      const reset = box.querySelector(".llm-reset");
      reset.hidden = name === "llm_config" || !(name in view.typed) || value === view.defaults[name];
      reset.title = `Back to ${view.defaults[name] || "empty"}`;
      const hint = box.querySelector(".llm-hint");
      hint.textContent = view.notes[name] || hint.dataset.hint;
    }

    async function send() {
      const sent = { ...edits };
      const reset = Object.keys(sent).filter((name) => sent[name] === null).join(" ");
      const set = Object.fromEntries(Object.entries(sent).filter(([, text]) => text !== null));
      const answer = await Bar.ask("settings", { ...set, reset, ...picks(), ...(view && { revision: view.revision }) });
      if (!answer) return null;
      for (const name in sent) if (edits[name] === sent[name]) delete edits[name];
      view = answer;
      show();
      return answer;
    }

    /* One at a time, so that the master gets the edits in their order. */
    function save() {
      clearTimeout(pause);
      return (saving = Promise.resolve(saving).then(send));
    }

    function note({ target, type }) {
      const name = target.closest("[data-field]")?.dataset.field;
      const choice = target.closest("[data-choice]")?.dataset.choice;
      if (!name && !choice && target.name !== LOCUST.shape) return;
      if (name) edits[name] = target.type === "checkbox" ? (target.checked ? "true" : "") : target.value;
      if (choice) edits.llm_load = choice;
      if (name === "llm_config") edits.llm_load = null;
      [failure, halfTyped] = [null, type === "input" ? name : null];
      clearTimeout(pause);
      pause = setTimeout(save, 300);
      if (type === "change" || (choice && choice !== view?.values.llm_load)) save();
    }

    picker?.addEventListener("click", () => setTimeout(save));
    form.addEventListener("input", note);
    form.addEventListener("change", note);
    form.addEventListener("click", ({ target }) => {
      if (!target.matches(".llm-reset")) return;
      edits[target.closest("[data-field]").dataset.field] = null;
      save();
    });
    beforeSubmit(form, async () => {
      [submitted, failure, halfTyped] = [true, null, null];
      const answer = await save();
      const changed = answer?.was_behind ? "The form was changed in another tab. Check it, and press Start again." : "";
      const refusal = answer ? answer.refusal || changed : "Locust did not answer.";
      if (refusal) {
        failure = { field: "", text: refusal };
        if (view) show();
      }
      return !refusal && !Object.keys(answer.errors).length;
    });

    failure = Bar.status().problem;
    await save();
    onStatus = (status, before) => {
      if (!form.isConnected) return;
      if (status.revision !== view?.revision) save();
      if (!view || (status.starts === before.starts && status.state === before.state)) return;
      failure = status.problem;
      show();
      if (failure && submitted) goToError(form);
    };
  }

  function editForm(form) {
    const boxes = insert(form, "llm-edit-form");
    const now = Bar.status().changeable ?? {};
    const fixed = !Object.keys(now).length;
    for (const [name, box] of Object.entries(boxes)) {
      box.hidden = !(name in now);
      inputOf(box).value = now[name] ?? "";
    }
    form.querySelector("[data-note]").textContent = fixed
      ? "Only a plain number of users or a plain rate can be changed, while it is sent. Stop the run to change anything else."
      : "The figures will mix both loads, and the report will say so. Stop the run to change anything else.";
    form.dataset.llm = fixed ? "fixed" : "edit";
    beforeSubmit(form, async () => {
      const answer = await Bar.ask("load", Object.keys(now).map((name) => [name, inputOf(boxes[name]).value]));
      const errors = answer?.errors ?? { "": "Locust did not answer." };
      showErrors(form, boxes, errors);
      return !Object.keys(errors).length;
    });
  }

  /* React makes and drops Locust's forms as it likes, so look again whenever the page changes. */
  function arrange() {
    const form = document.querySelector(`input[name=${LOCUST.users}]`)?.form;
    if (form && !form.elements.llmForm) {
      if (form.elements.host) startForm(form);
      else if (Bar.status().busy) editForm(form); // Otherwise the class picker has left our users out.
    }
    const header = [...document.querySelectorAll("header p, header button")];
    const newRun = header.find((each) => each.textContent === "New");
    if (location.hash === "#new" && (form || newRun)) { // From the list of runs.
      history.replaceState(null, "", location.pathname);
      if (!form) newRun.click();
    }
    const main = document.querySelector("main");
    const starting = form?.elements.llmForm?.value === "start";
    if (main && !main.contains(panel)) main.prepend(panel);
    // In the dialog of a new run, the bar must be within reach.
    const home = starting && !main?.contains(form) ? form.parentElement.parentElement : main;
    if (home && Bar.element.parentElement !== home) home.prepend(Bar.element);

    const { backgroundColor, color } = getComputedStyle(document.body); // Locust has a switch for its theme.
    document.body.style.setProperty("--llm-page", backgroundColor);
    document.body.style.colorScheme = color.startsWith("rgb(255") ? "dark" : "light";

    const ownStop = header.some((each) => each.textContent === "Stop" && each.offsetParent);
    const { stop, open_loop: openLoop } = Bar.status();
    Bar.element.classList.toggle("llm-has-stop", ownStop && stop === "Stop");
    panel.classList.toggle("llm-has-form", starting);
    // A rate or a trace has no users, and Locust's count of them would read as no load.
    header.find((each) => each.textContent === "Users")?.parentElement.classList.toggle("llm-unused", openLoop === true);
  }

  Bar.watch((status, before) => {
    // Locust's page follows only a run that it started itself, or that was under way when it was loaded.
    const startedElsewhere = before.state && status.starts !== before.starts && status.started_by !== TAB;
    if (startedElsewhere && !(status.problem && !status.began)) return location.reload();
    if (status.outcome !== before.outcome) outcome.innerHTML = status.outcome; // Our templates escape all text.
    onStatus(status, before);
    queueMicrotask(arrange);
  });
  new MutationObserver(arrange).observe(document.body, { childList: true, subtree: true });
})();
