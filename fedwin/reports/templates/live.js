const notice = document.getElementById("stale");
const { written, staleAfter, reloadFor } = notice.dataset;
const age = Date.now() / 1000 - Number(written);
if (staleAfter && age > Number(staleAfter)) {
  const since = age < 120 ? `${Math.round(age)} seconds` : `${Math.round(age / 60)} minutes`;
  notice.textContent = `This page is stale: nothing has rewritten it for ${since}. ` +
    "The run was killed, its machine is asleep, or this is a copy. What follows is how the run stood then.";
  notice.hidden = false;
  document.title = `Stale: ${document.title}`;
}
if (!reloadFor || age < Number(reloadFor)) setTimeout(() => location.reload(), 5000);
