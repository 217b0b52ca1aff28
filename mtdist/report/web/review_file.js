// Saving and loading review.csv.

const listReviewRows = () => exams.flatMap((exam) => getProgress(exam).rows);

function saveReview() {
  const lines = listReviewRows().map(([scan, decision]) => {
    const cell = `"${(scan.cell ?? scan.scan_id).replaceAll('"', '""')}"`;
    return `${cell},${encodeDecision(decision)}\n`;
  });
  if (!lines.length) return;
  const file = new Blob([`scan_id,${DECISION_FIELDS}\n`, ...lines], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(file), download: "review.csv" }).click();
  store.hasUnsavedChanges = false;
  store.onchange();
}

// RFC 4180. A spreadsheet with decimal commas saves semicolons between the fields.
function parseCsv(text) {
  const delimiter = /^[^\n,]*;/.test(text) ? ";" : ",";
  const field = new RegExp(`(?:"([^"]*(?:""[^"]*)*)"|([^"\\r\\n${delimiter}]*))(${delimiter}|\\r\\n?|\\n|$)`, "y");
  const rows = [[]];
  while (true) {
    const match = field.exec(text);
    if (!match) throw new Error(`row ${rows.length} has a misplaced quotation mark`);
    rows.at(-1).push(match[1]?.replaceAll('""', '"') ?? match[2]);
    if (!match[3]) return rows;
    if (match[3] !== delimiter) rows.push([]);
  }
}

// Returns the decisions by scan, and the number of rows whose scan is not in this report.
function parseReview(text) {
  const [header, ...rows] = parseCsv(text);
  const numberColumns = DECISION_FIELDS.slice(0, 5);
  const missingColumn = ["scan_id", ...numberColumns].find((column) => !header.includes(column));
  if (missingColumn) throw new Error(`it has no column ${missingColumn}`);
  const scans = [...scansByName.values()];
  const scansById = new Map([...scans.map((scan) => [scan.scan_id, scan]), ...scans.map((scan) => [scan.cell, scan])]);
  const review = { byScan: new Map(), unknownCount: 0 };
  rows.forEach((row, index) => {
    if (!row.some(Boolean)) return;
    const getCell = (column) => row[header.indexOf(column)] ?? "";
    const numbers = numberColumns.map((column) => {
      const value = Number(getCell(column).trim().replace(",", ".") || NaN);
      const isValid = column === "label" ? [ACCEPTED, REJECTED].includes(value) : Number.isFinite(value);
      const expected = column === "label" ? "1 or 0" : "a number";
      if (!isValid) throw new Error(`row ${index + 2}: ${column} must be ${expected}, got "${getCell(column)}"`);
      return value;
    });
    const reason = getCell("reason") && (REJECTION_REASONS.includes(getCell("reason")) ? getCell("reason") : "other");
    const scan = scansById.get(getCell("scan_id"));
    if (scan) review.byScan.set(scan, [...(review.byScan.get(scan) ?? []), decodeDecision([...numbers, reason])]);
    else review.unknownCount++;
  });
  if (!review.byScan.size) throw new Error("it has no decision on a scan of this cohort");
  return review;
}

// Adds decisions to those in the browser, and asks before it reverses any.
function mergeReview({ byScan, unknownCount }) {
  let conflictCount = 0;
  const changes = [...byScan].map(([scan, added]) => {
    store.refresh(scan);
    const { sources } = matchDecisions(store.get(scan), added);
    for (const [decision, earlier] of sources) conflictCount += earlier.filter(({ label }) => label !== decision.label).length;
    return { scan, removed: [...sources.values()].flat(), added };
  });
  if (conflictCount && !confirm(`This reverses ${formatCount(conflictCount, "decision")} in this browser. Continue?`)) return;
  for (const { scan, removed, added } of changes) replaceDecisions(scan, removed, added);
  store.onchange();
  const loaded = `Loaded ${formatCount([...byScan.values()].flat().length, "decision")}.`;
  showMessage(unknownCount ? `${loaded} Left out ${formatCount(unknownCount, "row")} of scans that are not in this cohort.` : loaded);
}

async function loadReview(file) {
  try {
    mergeReview(parseReview(await file.text()));
  } catch (error) {
    showMessage(`${file.name} was not loaded: ${error.message}.`);
  }
}
