// The server renders complete pages. This script draws their charts, polls for sections that are still loading,
// and submits forms without losing their input. Elements opt in through data attributes.
"use strict";

// benchmarks/console.py imitates this polling schedule.
const INITIAL_POLL_DELAY_MS = 100;
const MAX_POLL_DELAY_MS = 1000;
const POLL_BACKOFF_FACTOR = 1.5;
const POLL_DELAY_AFTER_PREVIEW_MS = 400;
const KEYBOARD_INPUT_WINDOW_MS = 100;
const KEYBOARD_SUBMIT_DELAY_MS = 900;
const LIVE_FORM_DELAY_MS = 400;
const DOWNLOAD_REDIRECT_DELAY_MS = 1000;
const FOCUS_STORAGE_KEY = "focus";
const HTTP_UNAUTHORIZED = 401;

let plotlyLoaded;
let lastKeyPressTime = -Infinity;
let autoSubmitTimer;
let pollTimer;
let latestPreviewNumber = 0;
let latestPreview = Promise.resolve();
let latestPreviewField;
let liveFormTimer;
let liveFormVersion = 0;
let liveFormRefresh = Promise.resolve();
// The fields whose input has been neither submitted nor stored in the URL.
const editedFields = new Set();

function findElements(selector, root = document) {
  return [...root.querySelectorAll(selector)];
}

function createElement(tagName, properties) {
  return Object.assign(document.createElement(tagName), properties);
}

async function parseHtmlResponse(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Plotly is large, so it is loaded only by pages that have a chart.
function loadPlotly() {
  plotlyLoaded ??= new Promise((resolve) => {
    document.head.append(createElement("script", { src: document.body.dataset.plotlyUrl, onload: resolve }));
  });
  return plotlyLoaded;
}

async function drawCharts() {
  const containers = findElements("[data-chart]:empty");
  if (containers.length === 0) return;
  await loadPlotly();
  for (const container of containers) {
    // A concurrent call may have drawn the chart while Plotly was loading.
    if (container.children.length === 0) Plotly.newPlot(container, JSON.parse(container.dataset.chart));
  }
}

// Replaces the elements that have `sectionIds` with their counterparts in the document `fetchedPage`.
function replaceSections(fetchedPage, sectionIds) {
  for (const sectionId of sectionIds) {
    const newSection = fetchedPage.getElementById(sectionId);
    if (newSection) document.getElementById(sectionId)?.replaceWith(newSection);
  }
  drawCharts();
  restoreFocus();
}

// Fetches the page again, with exponential backoff, until no section has data-loading. A preview omits slow sections,
// and marks them with data-deferred.
function pollLoadingSections(delayMs = INITIAL_POLL_DELAY_MS) {
  clearTimeout(pollTimer);
  const sectionIds = findElements("[data-loading], [data-deferred]").map((section) => section.id);
  if (sectionIds.length === 0) return;
  pollTimer = setTimeout(async () => {
    const url = location.href;
    const response = await fetch(url).catch(() => null);
    if (response?.status === HTTP_UNAUTHORIZED) return location.reload();
    if (response?.redirected) return location.assign(response.url);
    const fetchedPage = response && (await parseHtmlResponse(response));
    if (url !== location.href) return; // A preview has changed the state, and polls for it.
    if (fetchedPage) replaceSections(fetchedPage, sectionIds);
    pollLoadingSections(Math.min(delayMs * POLL_BACKOFF_FACTOR, MAX_POLL_DELAY_MS));
  }, delayMs);
}

function listEditedFields(form) {
  return [...editedFields].filter((field) => field.form === form);
}

function markAsSubmitted(form) {
  for (const field of listEditedFields(form)) editedFields.delete(field);
}

// Search boxes, sign-in and the options of a download are not worth a confirmation.
function hasUnsavedInput(field) {
  if (!field.isConnected || field.form.matches("[role=search], [data-native-submit], :has([data-download])")) {
    return false;
  }
  if (field.type === "checkbox") return field.checked !== field.defaultChecked;
  return field.value !== field.defaultValue; // A menu has no defaultValue, so any choice counts.
}

// Submits the form of a field that has data-auto-submit. Keyboard input is debounced, so that arrow keys can step
// through a menu.
function autoSubmitForm(field) {
  if (field.form.method === "get") sessionStorage.setItem(FOCUS_STORAGE_KEY, field.name);
  clearTimeout(autoSubmitTimer);
  const isKeyboardInput = performance.now() - lastKeyPressTime < KEYBOARD_INPUT_WINDOW_MS;
  if (isKeyboardInput) {
    autoSubmitTimer = setTimeout(() => field.form.requestSubmit(), KEYBOARD_SUBMIT_DELAY_MS);
  } else {
    field.form.requestSubmit();
  }
}

// Focuses the field that submitted the previous page. It may be in a section that is still loading.
function restoreFocus() {
  const fieldName = sessionStorage.getItem(FOCUS_STORAGE_KEY);
  findElements("[data-auto-submit]").find((field) => field.name === fieldName)?.focus();
  if (findElements("[data-loading]").length === 0) sessionStorage.removeItem(FOCUS_STORAGE_KEY);
}

// Makes the current values of a form with data-preview the state of the page: they are stored in the URL, and all
// elements with data-preview-target are refreshed. If the changed field has data-dependent-section, the controls in
// that section are reset and refreshed too.
async function previewForm(changedField) {
  const form = changedField.form;
  const query = new URLSearchParams(new FormData(form));
  const dependentSectionId = changedField.dataset.dependentSection;
  if (dependentSectionId) {
    for (const field of findElements("[name]", document.getElementById(dependentSectionId))) {
      query.delete(field.name);
      field.disabled = true; // Input would be lost when the field is replaced.
    }
  }
  const previewNumber = ++latestPreviewNumber;
  const url = `${form.action}?${query}`;
  const response = await fetch(`${url}&draft=1`);
  if (!response.ok) throw new Error(`The preview failed with status ${response.status}.`);
  const fetchedPage = await parseHtmlResponse(response);
  if (dependentSectionId) replaceSections(fetchedPage, [dependentSectionId]);
  if (previewNumber !== latestPreviewNumber) return;
  history.replaceState(null, "", url);
  markAsSubmitted(form);
  form.querySelector(".error")?.remove();
  replaceSections(fetchedPage, findElements("[data-preview-target]").map((section) => section.id));
  pollLoadingSections(POLL_DELAY_AFTER_PREVIEW_MS);
}

function startPreview(field) {
  latestPreviewField = field;
  latestPreview = previewForm(field);
  latestPreview.catch(() => showFormError(field.form, document.body.dataset.networkError));
  return latestPreview;
}

// Resolves once the page shows the latest input. A preview that failed is retried.
function waitForPreview() {
  return latestPreview.catch(() => startPreview(latestPreviewField));
}

// Replaces `oldRoot` with `newRoot`, but leaves a focused field in the document, so that it keeps its caret, its open
// menu and any text that an input method is composing. The field must be at the same depth in both trees.
function replaceAroundFocus(oldRoot, newRoot) {
  let oldNode = document.activeElement;
  const hadFocus = oldRoot.contains(oldNode);
  let newNode = hadFocus && oldNode.matches("input, select") && findElements("[id]", newRoot).find(({ id }) => id === oldNode.id);
  if (!newNode) {
    oldRoot.replaceWith(newRoot);
    if (hadFocus) newRoot.querySelector("[data-default-focus]")?.focus();
    return;
  }
  if (oldNode.matches("select")) oldNode.value = newNode.value;
  for (; oldNode !== oldRoot; oldNode = oldNode.parentNode) {
    const newParent = newNode.parentNode;
    const newSiblings = [...newParent.childNodes];
    const index = newSiblings.indexOf(newNode);
    for (const sibling of [...oldNode.parentNode.childNodes]) if (sibling !== oldNode) sibling.remove();
    oldNode.className = newNode.className;
    oldNode.before(...newSiblings.slice(0, index));
    oldNode.after(...newSiblings.slice(index + 1));
    newNode = newParent;
  }
}

// Fetches the page for the current fields of a form with data-live-section, and shows that section unless the fields
// have changed again.
async function refreshLiveForm(form, submitter, version) {
  if (version !== liveFormVersion) return;
  const url = `${form.action}?${new URLSearchParams(new FormData(form, submitter))}`;
  let fetchedPage;
  for (let delayMs = INITIAL_POLL_DELAY_MS; ; delayMs = Math.min(delayMs * POLL_BACKOFF_FACTOR, MAX_POLL_DELAY_MS)) {
    const response = await fetch(url);
    if (!response.ok) {
      markAsSubmitted(form);
      return location.assign(url);
    }
    fetchedPage = await parseHtmlResponse(response);
    if (!fetchedPage.querySelector("[data-loading]")) break;
    await new Promise((resolve) => setTimeout(resolve, delayMs));
  }
  if (version !== liveFormVersion) return;
  history.replaceState(null, "", url);
  markAsSubmitted(form);
  const section = document.getElementById(form.dataset.liveSection);
  section.ariaBusy = null;
  replaceAroundFocus(section, fetchedPage.getElementById(section.id));
  replaceSections(fetchedPage, findElements("[data-preview-target]").map((target) => target.id));
}

// Until the section shows the result of the change, its POST forms are disabled: they would submit the old state.
function scheduleLiveRefresh(form, submitter, delayMs) {
  const section = document.getElementById(form.dataset.liveSection);
  section.ariaBusy = true;
  for (const button of findElements("form[method=post] button", section)) button.disabled = true;
  const version = ++liveFormVersion;
  clearTimeout(liveFormTimer);
  liveFormTimer = setTimeout(() => {
    liveFormRefresh = liveFormRefresh
      .then(() => refreshLiveForm(form, submitter, version))
      .catch(() => showFormError(form, document.body.dataset.networkError));
  }, delayMs);
}

function showFormError(form, message) {
  form.querySelector(".error")?.remove();
  form.append(createElement("p", { className: "error", role: "alert", textContent: message }));
}

function getAttachmentName(response) {
  const match = /filename(?:\*=utf-8''|=")([^"]+)/.exec(response.headers.get("content-disposition"));
  return match && decodeURIComponent(match[1]);
}

// The form whose current fields a form with data-state-form submits along with its own.
function findStateForm(form) {
  return form.dataset.stateForm ? document.getElementById(form.dataset.stateForm) : null;
}

function buildFormData(form, submitter) {
  const formData = new FormData(form, submitter);
  const stateForm = findStateForm(form);
  if (stateForm) {
    // An unchecked box is absent from the form data, but still replaces the field of its name.
    for (const field of stateForm.elements) formData.delete(field.name);
    for (const [name, value] of new FormData(stateForm)) formData.append(name, value);
  }
  return formData;
}

async function handleFormResponse(form, response) {
  const attachmentName = getAttachmentName(response);
  const stateForm = findStateForm(form);
  const isStateEdited = stateForm && listEditedFields(stateForm).length > 0;
  if (attachmentName || response.redirected) [form, stateForm].forEach(markAsSubmitted);
  if (attachmentName) {
    createElement("a", { href: URL.createObjectURL(await response.blob()), download: attachmentName }).click();
    const nextUrl = form.dataset.urlAfterDownload;
    if (nextUrl) setTimeout(() => location.assign(nextUrl), DOWNLOAD_REDIRECT_DELAY_MS);
    else if (isStateEdited) setTimeout(() => stateForm.requestSubmit(), DOWNLOAD_REDIRECT_DELAY_MS);
  } else if (response.redirected) {
    location.assign(response.url);
  } else if (response.status === HTTP_UNAUTHORIZED) {
    location.reload();
  } else {
    const errorPage = await parseHtmlResponse(response);
    showFormError(form, errorPage.querySelector(".error")?.textContent ?? document.body.dataset.networkError);
  }
}

// Posts a form with fetch, so that an error appears inside the form and its input is preserved.
async function postForm(form, submitter) {
  if (form.ariaBusy) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  form.querySelector(".error")?.remove();
  const fileInput = form.elements.file;
  const uploadBytes = [...(fileInput?.files ?? [])].reduce((total, file) => total + file.size, 0);
  if (uploadBytes > fileInput?.dataset.maxBytes) return showFormError(form, fileInput.dataset.sizeError);
  form.ariaBusy = true;
  try {
    await waitForPreview();
    const response = await fetch(form.action, { method: "POST", body: buildFormData(form, submitter) });
    await handleFormResponse(form, response);
  } catch {
    showFormError(form, document.body.dataset.networkError);
  } finally {
    form.ariaBusy = null;
  }
}

// On a narrow screen, navigation bars scroll horizontally.
function scrollCurrentLinksIntoView() {
  const targetRightEdge = innerWidth / 1.5;
  for (const link of findElements("nav [aria-current]")) {
    link.parentNode.scrollLeft = link.getBoundingClientRect().right - targetRightEdge;
  }
}

document.addEventListener("keydown", () => {
  lastKeyPressTime = performance.now();
});

document.addEventListener("input", ({ target: field }) => {
  if (!field.form) return;
  editedFields.add(field);
  if (field.matches("[data-auto-submit]")) autoSubmitForm(field);
  else if (field.form.matches("[data-preview]")) startPreview(field);
  else if (field.form.dataset.liveSection) scheduleLiveRefresh(field.form, null, LIVE_FORM_DELAY_MS);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.dataset.liveSection) {
    event.preventDefault();
    return scheduleLiveRefresh(form, event.submitter, 0);
  }
  if (form.method !== "post" || form.matches("[data-native-submit]")) return markAsSubmitted(form);
  event.preventDefault();
  postForm(form, event.submitter);
});

// Covers every way to leave: links, the language switch, other forms, reloading and closing.
window.addEventListener("beforeunload", (event) => {
  if ([...editedFields].some(hasUnsavedInput)) event.preventDefault();
});

for (const field of findElements("[data-default-to-origin]")) field.value ||= location.origin;
scrollCurrentLinksIntoView();
drawCharts();
restoreFocus();
pollLoadingSections();
