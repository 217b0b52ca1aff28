// The reader's decisions. Each is a position in one scan, with a label and perhaps a reason.
// The browser stores them under each scan's digest, without any id.

const ACCEPTED = 1;
const REJECTED = 0;
const DECISION_FIELDS = ["x_mm", "y_mm", "z_mm", "diameter_mm", "label", "reason"];
const REJECTION_REASONS = ["stool", "fold", "ileocecal_valve", "rectal_tube", "extrinsic_compression", "artifact", "other"];

const computeDistance = (a, b) => Math.hypot(a.x_mm - b.x_mm, a.y_mm - b.y_mm, a.z_mm - b.z_mm);
const encodeDecision = (decision) => DECISION_FIELDS.map((field) => decision[field]);
const decodeDecision = (values) => Object.fromEntries(DECISION_FIELDS.map((field, index) => [field, values[index] ?? ""]));

function createDecision(point, label, reason = "") {
  const numbers = DECISION_FIELDS.slice(0, 4).map((field) => Number(point[field].toFixed(2)));
  return decodeDecision([...numbers, label, reason]);
}

// Assigns one scan's decisions to its candidates, by the rule that `train --labels` uses.
// `current` has each candidate's decision, and `sources` also those that it supersedes.
function matchDecisions(decisions, candidates) {
  const result = { current: new Map(), sources: new Map(), orphans: [] };
  for (const decision of decisions) {
    let nearest = null;
    let minDistance = Infinity;
    for (const candidate of candidates) {
      const distance = computeDistance(decision, candidate);
      const radius = Math.max(cohort.min_follow_mm, Math.min(decision.diameter_mm, candidate.diameter_mm) / 2);
      if (distance < Math.min(radius, minDistance)) [nearest, minDistance] = [candidate, distance];
    }
    if (nearest) result.sources.set(nearest, [...(result.sources.get(nearest) ?? []), decision]);
    else result.orphans.push(decision);
  }
  for (const [candidate, sources] of result.sources) {
    const [nearest] = sources.sort((a, b) => computeDistance(a, candidate) - computeDistance(b, candidate));
    const isExact = computeDistance(nearest, candidate) < cohort.same_candidate_mm;
    if (isExact || sources.every(({ label }) => label === nearest.label)) result.current.set(candidate, nearest);
    else result.orphans.push(...sources);
  }
  return result;
}

// A lesion is decided when its marked views are, or any view if none is marked.
function isDecided(views, hasDecision) {
  return views.some(hasDecision) && views.every((view) => !view.marked || hasDecision(view));
}

// The views that a decision on a whole lesion labels: the marked ones, or else the best one.
// A wrong pairing must not make a polyp of a candidate that the reader did not attend to.
function getPrimaryViews({ views }) {
  const markedViews = views.filter((view) => view.marked);
  return markedViews.length ? markedViews : [views.reduce((best, view) => (view.score > best.score ? view : best))];
}

// FNV-1a, because the path itself may name a patient.
function hashText(text) {
  let hash = 0xcbf29ce484222325n;
  for (const byte of new TextEncoder().encode(text)) hash = BigInt.asUintN(64, (hash ^ BigInt(byte)) * 0x100000001b3n);
  return hash.toString(36);
}

// Chromium has one storage for all local files, and a copied cohort has the same digests, so the
// keys hold the page's path too.
const COHORT_PREFIX = `mtdist:${cohort.id}:`;
const KEY_PREFIX = `${COHORT_PREFIX}${hashText(getPagePath())}:`;
const FORMAT_1_PREFIX = "mtdist:";

const store = {
  byScan: new Map(),
  unstoredScans: new Set(), // whose decisions the browser refused to store
  hasUnsavedChanges: false,
  onchange: () => {},

  get: (scan) => store.byScan.get(scan) ?? [],

  listKeys() {
    try {
      return Object.keys(localStorage);
    } catch {
      return []; // storage is disabled, which `set` reports
    }
  },

  // Reads a scan's decisions again, since another tab may have changed them.
  refresh(scan) {
    if (store.unstoredScans.has(scan)) return;
    try {
      let rows = JSON.parse(localStorage.getItem(KEY_PREFIX + scan.name));
      // Format 1 is shared by all copies of a cohort, so it is read but never changed.
      rows ??= Object.entries(JSON.parse(localStorage.getItem(FORMAT_1_PREFIX + scan.name))?.labels ?? {})
        .map(([position, label]) => [...position.split(",").map(Number), label]);
      store.byScan.set(scan, rows.map(decodeDecision));
      scan.exam.progress = null;
    } catch {
      // Storage is disabled, or the value is not a review.
    }
  },

  refreshKeys(keys) {
    const scans = keys.filter((key) => key.startsWith(FORMAT_1_PREFIX)).map((key) => scansByName.get(key.split(":").at(-1)));
    new Set(scans.filter(Boolean)).forEach(store.refresh);
    store.onchange();
  },

  // The caller calls `onchange` after its last change.
  set(scan, decisions) {
    store.byScan.set(scan, decisions);
    scan.exam.progress = null;
    try {
      const key = KEY_PREFIX + scan.name;
      if (decisions.length || FORMAT_1_PREFIX + scan.name in localStorage) {
        localStorage.setItem(key, JSON.stringify(decisions.map(encodeDecision)));
      } else localStorage.removeItem(key);
      store.unstoredScans.delete(scan);
    } catch {
      store.unstoredScans.add(scan);
      store.hasUnsavedChanges = true;
    }
  },

  clear() {
    for (const scan of store.byScan.keys()) store.set(scan, []);
    // These belong to scans that have left the cohort.
    for (const key of store.listKeys()) {
      if (key.startsWith(KEY_PREFIX) && !scansByName.has(key.slice(KEY_PREFIX.length))) localStorage.removeItem(key);
    }
    store.onchange();
  },

  // Returns the largest review of this cohort at another path, as decisions by scan.
  findOtherReview() {
    const reviews = new Map();
    for (const key of store.listKeys()) {
      if (!key.startsWith(COHORT_PREFIX) || key.startsWith(KEY_PREFIX)) continue;
      const [pathHash, name] = key.slice(COHORT_PREFIX.length).split(":");
      const rows = JSON.parse(localStorage.getItem(key));
      if (!scansByName.has(name) || !rows.length) continue;
      if (!reviews.has(pathHash)) reviews.set(pathHash, new Map());
      reviews.get(pathHash).set(scansByName.get(name), rows.map(decodeDecision));
    }
    return [...reviews.values()].sort((a, b) => b.size - a.size)[0];
  },
};

// Matches an exam's decisions to its marks without loading its page. `exam.targets` lists the
// marks' views, and the other candidates that are near enough to compete for a decision.
function getProgress(exam) {
  if (exam.progress) return exam.progress;
  const progress = (exam.progress = { decidedCount: 0, otherCount: 0, rows: [] });
  if (!exam.scans.some((scan) => store.get(scan).length)) return progress;
  const targets = JSON.parse(exam.targets ?? "[]").map(([scan, x_mm, y_mm, z_mm, diameter_mm, lesion, marked]) =>
    ({ scan, x_mm, y_mm, z_mm, diameter_mm, lesion, marked }));
  const decidedViews = new Set();
  exam.scans.forEach((scan, index) => {
    const { current, sources } = matchDecisions(store.get(scan), targets.filter((target) => target.scan === index));
    const remaining = new Set(store.get(scan));
    for (const [view, { label, reason }] of current) {
      if (view.lesion < 0) continue;
      decidedViews.add(view);
      sources.get(view).forEach((source) => remaining.delete(source));
      progress.rows.push([scan, createDecision(view, label, reason)]);
    }
    progress.otherCount += remaining.size;
    remaining.forEach((decision) => progress.rows.push([scan, decision]));
  });
  for (let lesion = 0; lesion < exam.marks; lesion++) {
    const views = targets.filter((target) => target.lesion === lesion);
    if (isDecided(views, (view) => decidedViews.has(view))) progress.decidedCount++;
  }
  return progress;
}

function formatProgress({ decidedCount, otherCount }, markCount) {
  const decided = markCount && `${decidedCount.toLocaleString("en")} of ${markCount.toLocaleString("en")} decided`;
  return joinTexts(decided, otherCount && formatCount(otherCount, "other decision"));
}

// The decisions on one exam's page, with a history for undoing.
class ExamReview {
  constructor(exam, lesions) {
    this.exam = exam;
    const views = lesions.flatMap((lesion) => lesion.views);
    this.viewsByScan = exam.scans.map((_, index) => views.filter((view) => view.scan === index));
    this.history = [];
    this.match();
  }

  match() {
    this.matches = this.exam.scans.map((scan, index) => matchDecisions(store.get(scan), this.viewsByScan[index]));
  }

  getDecision(view) {
    return this.matches[view.scan].current.get(view);
  }

  // Returns "accepted", "rejected", "mixed", or "" if no view has a decision.
  getVerdict(views) {
    const labels = new Set(views.map((view) => this.getDecision(view)?.label));
    labels.delete(undefined);
    if (!labels.size) return "";
    if (labels.size > 1 || !isDecided(views, (view) => this.getDecision(view))) return "mixed";
    return labels.has(ACCEPTED) ? "accepted" : "rejected";
  }

  getLesionVerdict(lesion) {
    return this.getVerdict(getPrimaryViews(lesion)) || this.getVerdict(lesion.views);
  }

  decideLesion(lesion, label, reason) {
    this.decide(lesion, label === null ? lesion.views : getPrimaryViews(lesion), label, reason);
  }

  // A `label` of null removes the decisions. Rejecting again without a `reason` keeps the old one.
  decide(lesion, views, label, reason) {
    this.exam.scans.forEach(store.refresh);
    this.match();
    this.applyChanges(lesion, views.map((view) => {
      const newReason = label === REJECTED ? (reason ?? this.getDecision(view)?.reason) : "";
      const added = label === null ? [] : [createDecision(view, label, newReason)];
      return { scan: this.exam.scans[view.scan], removed: this.matches[view.scan].sources.get(view) ?? [], added };
    }));
  }

  dropOrphan(scan, decision) {
    this.applyChanges(null, [{ scan, removed: [decision], added: [] }]);
  }

  applyChanges(lesion, changes) {
    const isChange = ({ removed, added }) => String(removed.map(encodeDecision)) !== String(added.map(encodeDecision));
    if (!changes.some(isChange)) return;
    this.history.push({ lesion, changes });
    for (const { scan, removed, added } of changes) replaceDecisions(scan, removed, added);
    store.onchange();
  }

  // Returns the step that was undone, if any.
  undo() {
    const step = this.history.pop();
    for (const { scan, removed, added } of step?.changes ?? []) replaceDecisions(scan, added, removed);
    store.onchange();
    return step;
  }
}

// Also removes any decision at the position of one of `added`.
function replaceDecisions(scan, removed, added) {
  store.refresh(scan);
  const isReplaced = (decision) => [...removed, ...added].some((other) => computeDistance(decision, other) === 0);
  store.set(scan, [...store.get(scan).filter((decision) => !isReplaced(decision)), ...added]);
}
