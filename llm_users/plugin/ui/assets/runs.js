/* Filters the list of runs, and hands the ticked ones to the forms. The rows' inputs belong to no form,
   as a browser takes seconds to attach thousands of them. */
(() => {
  const [runs, filter, compare, again] = ["runs", "filter", "compare", "again"].map((id) => document.getElementById(id));
  const ticked = () => [...runs.querySelectorAll(":checked")].map((box) => box.value);

  function enable() {
    const count = ticked().length;
    for (const button of compare.querySelectorAll("button")) button.disabled = count < 2 || count > (button.name ? 2 : compare.dataset.most);
  }
  runs.addEventListener("change", enable);
  addEventListener("pageshow", enable);
  compare.addEventListener("formdata", ({ formData }) => ticked().forEach((name) => formData.append("run", name)));

  runs.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    again.onformdata = ({ formData }) => formData.set("again", target.value);
    again.submit();
  });

  filter.addEventListener("input", () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const row of runs.children) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
  });
})();
