// Routing by the URL's fragment, the keyboard, and the header.

let currentView = {};

async function createView(kind, exam) {
  if (exam) return new ExamView(exam, await loadExam(exam));
  return kind === "evaluation" && cohort.evaluation ? createEvaluationView() : createListView();
}

function saveScrollPosition() {
  if (currentView.name) session.state.scroll[currentView.name] = scrollY;
  session.save();
}

async function showRequestedView() {
  const fragment = location.hash;
  const [kind, name, target] = fragment.slice(1).split("/");
  const exam = kind === "exam" && examsByName.get(name);
  if (!exam || currentView.exam !== exam) {
    saveScrollPosition();
    // A key that is pressed while a page loads must not act on the previous exam.
    currentView = {};
    const view = await createView(kind, exam);
    if (location.hash !== fragment) return;
    currentView = view;
    setChildren(document.getElementById("toolbar"), view.toolbar);
    setChildren(document.getElementById("view"), view.nodes);
    updateHeaderHeight();
    scrollTo(0, session.state.scroll[view.name] ?? 0);
  }
  currentView.showTarget?.(target);
}

function updateHeaderHeight() {
  document.documentElement.style.setProperty("--header-height", `${document.querySelector("header").offsetHeight}px`);
}

function updateProgress() {
  const total = { decidedCount: 0, otherCount: 0, markCount: 0, rowCount: 0 };
  for (const exam of exams) {
    const { decidedCount, otherCount, rows } = getProgress(exam);
    total.decidedCount += decidedCount;
    total.otherCount += otherCount;
    total.markCount += exam.marks ?? 0;
    total.rowCount += rows.length;
  }
  const warning = store.hasUnsavedChanges && "this browser does not store them: save the file";
  document.getElementById("progress").textContent = joinTexts(formatProgress(total, total.markCount), warning);
  for (const id of ["save", "clear"]) document.getElementById(id).disabled = !total.rowCount;
}

// A copy has the original's pages, so its name is taken from the URL: COHORT/report/index.html.
function showCohortName() {
  const directory = getPagePath().split("/").at(-3);
  const text = !directory || directory === cohort.name ? cohort.name : `${directory} (from ${cohort.name})`;
  Object.assign(document.getElementById("cohort-name"), { textContent: text, title: getPagePath() });
}

function offerOtherReview() {
  const byScan = !listReviewRows().length && store.findOtherReview();
  if (!byScan) return;
  const count = formatCount([...byScan.values()].flat().length, "decision");
  showMessage(`This browser has ${count} on this cohort at another location.`, createButton("Copy them here", () => mergeReview({ byScan })));
}

const GLOBAL_KEYS = {
  s: saveReview,
  escape: () => (location.hash = ""),
  ...Object.fromEntries(Object.keys(DISPLAY_TOGGLES).map((key) => [key, () => toggleDisplay(key)])),
};

function handleKey(event) {
  const key = event.key.toLowerCase();
  const isArrow = key.startsWith("arrow");
  const isForControl = event.target.matches(isArrow ? "[type=search], [type=number], select" : "[type=search], [type=number]");
  const action = currentView.keys?.[key] ?? GLOBAL_KEYS[key];
  if (!action || isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // A key that is held down may page through slices, but not decide.
  if (isArrow || !event.repeat) action();
}

// Following a link to the current fragment fires no hashchange event.
function handleClick(event) {
  if (event.target.closest("a")?.getAttribute("href") === location.hash) showRequestedView();
}

history.scrollRestoration = "manual";
addEventListener("keydown", handleKey);
addEventListener("click", handleClick);
addEventListener("hashchange", showRequestedView);
// By the time of pagehide, the layout may have changed and moved the position.
addEventListener("scroll", saveScrollPosition);
addEventListener("storage", (event) => event.key && store.refreshKeys([event.key]));
addEventListener("beforeunload", (event) => store.hasUnsavedChanges && event.preventDefault());
new ResizeObserver(updateHeaderHeight).observe(document.querySelector("header"));

const fileInput = document.getElementById("review-file");
fileInput.onchange = async () => {
  if (fileInput.files.length) await loadReview(fileInput.files[0]);
  fileInput.value = "";
};
document.getElementById("load").onclick = () => fileInput.click();
document.getElementById("save").onclick = saveReview;
document.getElementById("clear").onclick = () => {
  const name = document.getElementById("cohort-name").textContent;
  if (confirm(`Delete every decision on ${name} from this browser? Saved files and other copies are not changed.`)) store.clear();
};
document.getElementById("evaluation-link").hidden = !cohort.evaluation;
document.getElementById("provenance").textContent = joinTexts(cohort.provenance, cohort.threshold);
store.onchange = () => {
  updateProgress();
  currentView.update?.();
};
showCohortName();
store.refreshKeys(store.listKeys());
offerOtherReview();
showRequestedView();
