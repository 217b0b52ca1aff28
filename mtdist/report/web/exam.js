// An exam's page: the colon, each lesion once, and the candidates below the threshold.

const CANDIDATES_PER_PAGE = 10;
const KEY_HELP = [
  ["\u2191 \u2193", "lesion"], ["A", "accept"], ["R", "reject"], [`1\u2013${REJECTION_REASONS.length}`, "reject with a reason"], ["U", "undo"],
  ["Del", "undecide"], ["\u2190 \u2192", "slices"], ["W", "window"], ["Z", "zoom"], ["M", "rings"], ["N P", "exam"], ["S", "save"], ["Esc", "list"],
];

async function loadExam(exam) {
  const page = exam.page && (await loadPage(`exams/${exam.page}`));
  if (!page) return null;
  await Promise.all(page.scans.map(async (scan, index) => {
    Object.assign(scan, exam.scans[index], { index, assets: scan.page && (await loadPage(`scans/${scan.page}`)) });
  }));
  page.lesions.forEach((lesion, index) => Object.assign(lesion, { index, url: getExamUrl(exam, `lesion-${index + 1}`) }));
  return page;
}

function createExamBanners(exam, page) {
  const meanings = { failed: "This exam was not searched.", incomplete: "This exam cannot be called negative." };
  const remedy = "run mtdist report, and reload";
  const scansWithoutImages = page?.scans.filter((scan) => scan.error || (scan.page && !scan.assets)) ?? [];
  return [
    exam.status === "ok"
      ? exam.reason && createText("p.muted", `Note: ${exam.reason}`)
      : createText(`p.banner.${exam.status}`, createText("strong", meanings[exam.status]), ` Reason: ${exam.reason}`),
    !page && createText("p.banner.failed", `This exam's results cannot be shown: ${exam.page_error ?? remedy}`),
    scansWithoutImages.map((scan) => createText("p.banner.failed", `The images of ${scan.scan_id} cannot be shown: ${scan.error ?? remedy}`)),
  ];
}

// Returns whether the reader can see enough of a card for a key to act on it.
function isInView(card) {
  const box = card.getBoundingClientRect();
  const top = document.querySelector("header").getBoundingClientRect().bottom;
  const visibleHeight = Math.min(box.bottom, innerHeight) - Math.max(box.top, top);
  return visibleHeight >= 0.5 * Math.min(box.height, innerHeight - top);
}

// The filters of the candidates below the threshold. `onchange` gets a predicate.
function createCandidateFilters(page, onchange) {
  const scanLabels = page.scans.map((scan, index) => [`scan-${index}`, `${getScanLabel(scan)}: ${scan.scan_id}`]);
  const scanSelect = createSelect("Scan", Object.fromEntries([["", "Any scan"], ...scanLabels]), applyFilters);
  const segmentLabels = Object.keys(cohort.segment_colors).filter(Boolean).map((segment) => [segment, segment]);
  const segmentSelect = createSelect("Segment", Object.fromEntries([["", "Any segment"], ...segmentLabels]), applyFilters);
  const sliceInput = createElement("input", { type: "number", placeholder: "Near slice", ariaLabel: "Near slice", oninput: applyFilters });
  const truthCheckbox = createElement("input", { type: "checkbox", onchange: applyFilters });
  const nearTruth = new Set(page.truth.flatMap((truth) => truth.nearby.map((link) => link.lesion)));

  function applyFilters() {
    const isViewIncluded = (view) =>
      (!scanSelect.value || scanSelect.value === `scan-${view.scan}`) &&
      (!sliceInput.value || Math.abs(view.slice_number - sliceInput.valueAsNumber) <= cohort.near_slices);
    onchange((lesion) =>
      lesion.views.some(isViewIncluded) &&
      (!segmentSelect.value || segmentSelect.value === lesion.segment) &&
      (!truthCheckbox.checked || nearTruth.has(lesion.index)));
  }

  const truthFilter = page.truth.length > 0 && createText("label.button", truthCheckbox, " Near the truth");
  return createText("div.row.filters", scanSelect, segmentSelect, sliceInput, truthFilter);
}

class ExamView {
  constructor(exam, page) {
    this.exam = exam;
    this.page = page ?? { scans: [], lesions: [], segments: [], truth: [] };
    const { scans, lesions, truth } = this.page;
    this.review = page && new ExamReview(exam, lesions);
    this.marks = lesions.filter((lesion) => lesion.marked);
    this.candidates = lesions.slice(this.marks.length);
    this.cards = new Map();
    this.shownLesions = [];
    this.selected = null;
    this.truthCards = truth.map((entry) => createTruthCard(entry, scans, lesions));
    // Candidates that are shown whatever their rank: those that a link opened, or that are decided.
    this.pinnedCandidates = new Set(this.candidates.filter((lesion) => lesion.views.some((view) => view.marked)));
    this.candidateLimit = Math.max(0, cohort.min_cards - this.marks.length);
    this.isCandidateIncluded = null;

    this.progress = createElement("span", { id: "exam-progress" });
    this.undoButton = createButton("Undo", () => this.undo());
    this.moreButton = createButton("Show more candidates", () => {
      this.candidateLimit += CANDIDATES_PER_PAGE;
      this.update();
    });
    this.containers = Object.fromEntries(["scans", "strip", "orphans", "candidates", "candidate-count"].map((id) => [id, createElement("div", { id })]));
    this.toolbar = this.createToolbar();
    this.nodes = [createExamBanners(exam, page), page && this.createBody()];
    this.keys = this.createKeys();
    this.update();
  }

  createToolbar() {
    const { exam } = this;
    const navigation = [["Previous exam", -1], ["Next exam", 1]].map(([text, step]) =>
      createButton(text, () => this.openNeighbor(step), { disabled: !list.getNeighbor(exam, step) }));
    return createText("div.row",
      createText("div.row.grow.exam-title",
        createText("h1", getExamTitle(exam)), createStatusBadge(exam.status),
        createText("span.muted", LIST_COLUMNS.Exam.getValue(exam)), this.progress),
      createText("div.row.actions", createDisplayButtons(), this.undoButton, navigation));
  }

  createBody() {
    const { exam, page, marks, containers } = this;
    const noMarks = { ok: "No marks", incomplete: "No marks in what could be searched", failed: "Not searched" }[exam.status];
    const filters = createCandidateFilters(page, (isIncluded) => {
      Object.assign(this, { isCandidateIncluded: isIncluded, candidateLimit: CANDIDATES_PER_PAGE });
      this.update();
    });
    return createText("div.columns",
      createText("aside", containers.scans, this.createOtherExamLinks()),
      createText("div",
        containers.strip,
        createCoverageLegend(exam, page.segments),
        containers.orphans,
        this.truthCards.length > 0 && [createText("h2", `The truth: ${formatCount(this.truthCards.length, "lesion")}`), this.truthCards],
        createText("h2", marks.length ? formatCount(marks.length, "mark") : noMarks),
        createElement("div", { id: "marks" }, marks.map((lesion) => this.getCard(lesion).node)),
        this.candidates.length > 0 && [
          createText("h2", "Not marked: candidates below the threshold. Accept one to record a missed lesion."),
          filters, containers.candidates, createText("div.row", this.moreButton, containers["candidate-count"]),
        ],
        createText("p.keys.row", KEY_HELP.map(([key, action]) => createText("span", createText("kbd", key), ` ${action}`)))));
  }

  createOtherExamLinks() {
    const { exam } = this;
    const others = exams.filter((other) => exam.patient_id && other.patient_id === exam.patient_id && other !== exam);
    const links = others.map((other) => createText("p", createElement("a", { href: getExamUrl(other) }, joinTexts(other.study_date, other.exam_id))));
    return links.length > 0 && [createText("h2", "The patient's other exams"), links];
  }

  createKeys() {
    const moveSelection = (step) => () => this.select(this.getAdjacentLesion(step) ?? this.selected, true);
    const reasonKeys = REJECTION_REASONS.map((reason, index) => [index + 1, () => this.decideSelected(REJECTED, reason)]);
    return {
      arrowdown: moveSelection(1),
      arrowup: moveSelection(-1),
      j: moveSelection(1),
      k: moveSelection(-1),
      a: () => this.decideSelected(ACCEPTED),
      r: () => this.decideSelected(REJECTED),
      ...Object.fromEntries(reasonKeys),
      delete: () => this.decideSelected(null),
      u: () => this.undo(),
      arrowright: () => stepSlices(this.cards.get(this.selected)?.node, 1),
      arrowleft: () => stepSlices(this.cards.get(this.selected)?.node, -1),
      n: () => this.openNeighbor(1),
      p: () => this.openNeighbor(-1),
    };
  }

  getCard(lesion) {
    if (!this.cards.has(lesion)) {
      const card = createLesionCard(lesion, this.page.scans, this.review);
      for (const type of ["click", "focusin"]) card.node.addEventListener(type, () => this.select(lesion, false));
      this.cards.set(lesion, card);
    }
    return this.cards.get(lesion);
  }

  getAdjacentLesion(step) {
    return this.shownLesions[this.shownLesions.indexOf(this.selected) + step];
  }

  openNeighbor(step) {
    const neighbor = list.getNeighbor(this.exam, step);
    if (neighbor) location.hash = getExamUrl(neighbor);
  }

  // `target` is "lesion-NUMBER", "truth-NUMBER" or "candidate-SCAN-NUMBER".
  showTarget(target) {
    const [kind, first, second] = target?.split("-") ?? [];
    const { scans, lesions } = this.page;
    const isTargetView = (view) => scans[view.scan].name === first && view.candidate === Number(second);
    if (kind === "truth") {
      this.select(null, false);
      this.truthCards[first - 1]?.classList.add("selected");
      this.truthCards[first - 1]?.scrollIntoView();
    } else if (kind === "lesion") this.select(lesions[first - 1], true);
    else if (kind === "candidate") this.select(lesions.find((lesion) => lesion.views.some(isTargetView)), true);
    else this.select(this.shownLesions[0], false);
  }

  select(lesion, shouldScroll) {
    this.selected = lesion;
    this.truthCards.forEach((card) => card.classList.remove("selected"));
    if (lesion && !this.shownLesions.includes(lesion)) {
      this.pinnedCandidates.add(lesion);
      this.updateCandidates();
    }
    this.updateStates();
    if (lesion && shouldScroll) this.getCard(lesion).node.scrollIntoView({ block: "nearest" });
  }

  // A key decides only a card that is in view. It then advances, but not from marks to candidates.
  decideSelected(label, reason) {
    const lesion = this.selected;
    if (!lesion) return;
    if (!isInView(this.getCard(lesion).node)) return this.select(lesion, true);
    document.activeElement.blur(); // Space or Enter would press a button that was clicked earlier
    this.review.decideLesion(lesion, label, reason);
    const next = this.getAdjacentLesion(1);
    if (label !== null && next?.marked === lesion.marked) this.select(next, true);
  }

  undo() {
    const step = this.review?.undo();
    if (step?.lesion) this.select(step.lesion, true);
    else if (step) this.containers.orphans.scrollIntoView({ block: "nearest" });
  }

  update() {
    this.progress.textContent = formatProgress(getProgress(this.exam), this.exam.marks);
    this.undoButton.disabled = !this.review?.history.length;
    if (!this.review) return;
    this.review.match();
    for (const lesion of this.candidates) if (this.review.getLesionVerdict(lesion)) this.pinnedCandidates.add(lesion);
    const orphans = createOrphanRows(this.page.scans, this.review);
    const heading = createText("strong", `${formatCount(orphans.length, "earlier decision")} with no matching candidate`);
    setChildren(this.containers.orphans, orphans.length > 0 && createText("div.banner.incomplete", heading, orphans));
    this.updateCandidates();
    this.updateStates();
  }

  updateCandidates() {
    const { containers, page } = this;
    const included = this.candidates.filter(this.isCandidateIncluded ?? (() => true));
    const ranked = new Set(included.slice(0, this.candidateLimit));
    const shown = this.candidates.filter((lesion) => ranked.has(lesion) || this.pinnedCandidates.has(lesion));
    const remainingCount = included.filter((lesion) => !shown.includes(lesion)).length;
    this.moreButton.disabled = !remainingCount;
    setChildren(containers["candidate-count"], createText("span.muted", `${formatCount(included.length, "candidate")}, ${remainingCount} not shown`));
    const lesions = [...this.marks, ...shown];
    const isUnchanged = lesions.length === this.shownLesions.length && lesions.every((lesion, index) => lesion === this.shownLesions[index]);
    if (isUnchanged && containers.scans.hasChildNodes()) return;
    this.shownLesions = lesions;
    if (!lesions.includes(this.selected)) this.selected = null;
    setChildren(containers.candidates, shown.map((lesion) => this.getCard(lesion).node));
    stepSlices(containers.candidates, 0); // the window may have changed while a card was hidden
    setChildren(containers.scans, page.scans.map((scan) => createScanSection(scan, lesions)));
    setChildren(containers.strip, createStrip(page.scans, lesions));
  }

  updateStates() {
    const roots = [this.containers.scans, this.containers.strip, ...this.shownLesions.map((lesion) => this.getCard(lesion).node.parentNode)];
    for (const lesion of this.shownLesions) this.getCard(lesion).update();
    for (const node of [...new Set(roots)].flatMap((root) => [...root.querySelectorAll("[data-lesion]")])) {
      const lesion = this.page.lesions[node.dataset.lesion];
      node.dataset.verdict = this.review.getLesionVerdict(lesion);
      node.classList.toggle("selected", lesion === this.selected);
      node.classList.toggle("unmarked", !lesion.marked);
    }
  }
}
