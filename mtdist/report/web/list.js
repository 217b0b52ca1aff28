// The list of exams. The document holds one page of rows, however many exams there are.

const ROWS_PER_PAGE = 100;
const STATUS_PRIORITY = { failed: 2, incomplete: 1, ok: 0 };
// Each number is prefixed with its length, so that 9 sorts before 10.
const toNaturalKey = (text) => text.toLowerCase().replace(/\d+/g, (digits) => String.fromCharCode(48, digits.length) + digits);

const LIST_COLUMNS = {
  Patient: { getValue: getExamTitle, isText: true, render: (exam) => createExamLink(exam) },
  Exam: { getValue: (exam) => joinTexts(exam.study_date, exam.exam_id !== getExamTitle(exam) && exam.exam_id), isText: true },
  Scans: { getValue: (exam) => exam.scans.map((scan) => scan.position || "unknown").join(", "), isText: true },
  Status: { getValue: (exam) => STATUS_PRIORITY[exam.status], render: (exam) => createStatusBadge(exam.status) },
  // A count of 0 is a result only if the whole colon was searched.
  Marks: { getValue: (exam) => exam.marks, render: (exam) => exam.marks || (exam.status === "ok" ? 0 : "not known") },
  Largest: { getValue: (exam) => exam.max_diameter_mm, render: (exam) => exam.marks > 0 && formatDiameter(exam.max_diameter_mm) },
  "Top score": { getValue: (exam) => exam.score, render: (exam) => exam.score >= -1 && exam.score?.toFixed(2) },
  Review: { getValue: (exam) => exam.marks - getProgress(exam).decidedCount, render: (exam) => formatProgress(getProgress(exam), exam.marks) },
};

const LIST_FILTERS = {
  All: () => true,
  "With marks": (exam) => exam.marks > 0,
  "Not reviewed": (exam) => exam.marks > getProgress(exam).decidedCount,
  "No marks": (exam) => exam.status === "ok" && exam.marks === 0,
  Incomplete: (exam) => exam.status === "incomplete",
  Failed: (exam) => exam.status === "failed",
};

const list = {
  state: (session.state.list = { filter: "All", search: "", column: "Status", direction: -1, page: 0, ...session.state.list }),
  sorted: null,
  filtered: null, // the order that "Next exam" follows

  // Ties are broken by the top score.
  sort() {
    const { getValue, isText } = LIST_COLUMNS[list.state.column];
    const entries = exams.map((exam) => ({ exam, key: isText ? toNaturalKey(getValue(exam)) : (getValue(exam) ?? -9), score: exam.score ?? -9 }));
    entries.sort((a, b) => list.state.direction * ((a.key > b.key) - (a.key < b.key)) || b.score - a.score);
    list.sorted = entries.map(({ exam }) => exam);
  },

  filter() {
    const terms = list.state.search.toLowerCase().split(/\s+/).filter(Boolean);
    const isIncluded = LIST_FILTERS[list.state.filter];
    list.filtered = list.sorted.filter((exam) => isIncluded(exam) && terms.every((term) => getSearchText(exam).includes(term)));
  },

  getNeighbor(exam, step) {
    if (!list.sorted) {
      list.sort();
      list.filter();
    }
    const order = list.filtered.includes(exam) ? list.filtered : list.sorted;
    return order[order.indexOf(exam) + step];
  },
};

function getSearchText(exam) {
  exam.searchText ??= [
    exam.patient_id, exam.exam_id, exam.study_date, exam.status, exam.reason,
    ...exam.scans.map((scan) => `${scan.scan_id} ${scan.position}`),
  ].join(" ").toLowerCase();
  return exam.searchText;
}

function createListRow(exam) {
  const cells = Object.values(LIST_COLUMNS).map(({ getValue, render = getValue }) => createText("td", render(exam)));
  return createText("tr", cells, exam.reason && createText("td.reason", exam.reason));
}

// The controls are updated in place, so that they keep the keyboard's focus.
function createListView() {
  const { state } = list;
  const search = createElement("input.grow", {
    type: "search", value: state.search, placeholder: "Find a patient, a scan or a reason", oninput: () => changeState({ search: search.value }),
  });
  const filterButtons = Object.keys(LIST_FILTERS).map((filter) => createButton("", () => changeState({ filter }), { value: filter }));
  const headings = Object.entries(LIST_COLUMNS).map(([column, { isText }]) => {
    const getDirection = () => (column === state.column ? -state.direction : isText ? 1 : -1);
    return createText("th", createButton(column, () => changeState({ column, direction: getDirection() })));
  });
  const body = createElement("tbody");
  const table = createElement("table", { id: "exams" }, createText("thead", createText("tr", headings)), body);
  const range = createElement("span.muted", { id: "range" });
  const [previousButton, nextButton] = [["Previous", -1], ["Next", 1]].map(([text, step]) =>
    createButton(text, () => {
      changeState({ page: state.page + step });
      scrollTo(0, 0);
    }));

  function changeState(changes) {
    Object.assign(state, { page: 0 }, changes);
    session.save();
    if (changes.column) list.sort();
    update();
  }

  function update() {
    list.filter();
    const total = list.filtered.length;
    state.page = Math.max(0, Math.min(state.page, Math.ceil(total / ROWS_PER_PAGE) - 1));
    const start = state.page * ROWS_PER_PAGE;
    const rows = list.filtered.slice(start, start + ROWS_PER_PAGE);
    setChildren(body, rows.map(createListRow));
    for (const button of filterButtons) {
      button.textContent = `${button.value} (${exams.filter(LIST_FILTERS[button.value]).length.toLocaleString("en")})`;
      button.ariaPressed = button.value === state.filter;
    }
    for (const heading of headings) {
      heading.ariaSort = heading.textContent !== state.column ? "none" : state.direction > 0 ? "ascending" : "descending";
    }
    previousButton.disabled = start === 0;
    nextButton.disabled = start + ROWS_PER_PAGE >= total;
    range.textContent = total ? `${start + 1} to ${start + rows.length} of ${formatCount(total, "exam")}` : "No exams";
  }

  list.sort();
  update();
  const problemCount = exams.filter((exam) => exam.status !== "ok").length;
  const warning = `${problemCount.toLocaleString("en")} of ${formatCount(exams.length, "exam")} failed or could not be wholly searched. No such exam is negative.`;
  return {
    name: "list",
    nodes: [
      problemCount > 0 && createText("p.banner.incomplete", warning),
      createText("div.row", filterButtons, search),
      table,
      createText("div.row", previousButton, nextButton, range),
    ],
    toolbar: cohort.threshold && createElement("p.muted", { id: "threshold" }, cohort.threshold),
    update,
    keys: { "/": () => search.focus(), n: () => list.filtered.length && (location.hash = getExamUrl(list.filtered[0])) },
  };
}
