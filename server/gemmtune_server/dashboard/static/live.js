// Keeps a page up to date by fetching it again. The server renders, and escapes, everything.

const INTERVAL_MS = 2000;

async function refresh() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [shown, fresh] = [document, page].map((each) => each.querySelector("main"));
  const inUse = !getSelection().isCollapsed || shown.querySelector(":focus-visible");
  if (inUse || shown.isEqualNode(fresh)) return;

  const tables = () => [...document.querySelectorAll(".scroll")];
  const offsets = tables().map((table) => table.scrollLeft);
  shown.replaceWith(fresh);
  tables().forEach((table, index) => (table.scrollLeft = offsets[index] ?? 0));
}

for (;;) {
  await new Promise((wake) => setTimeout(wake, INTERVAL_MS));
  if (document.hidden) continue;
  document.getElementById("offline").hidden = await refresh().then(() => true, () => false);
}
