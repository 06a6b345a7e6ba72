// Renders the state that the server's session describes; server.py lists the messages.
// All text is inserted as text, never as markup.

const HEARTBEAT_INTERVAL_MS = 200;
const RECONNECT_DELAY_MS = 1000;
const DRAG_THRESHOLD_PX = 14;
const MAX_FIELD_LENGTH = 500;
const MASK_FILL_ALPHA = 90;
const MASK_EDGE_ALPHA = 255;
const OVERLAY_OPACITY = 0.5;
const TOOL_DESCRIPTIONS = {
  select: "Click an object, or drag a box around it",
  another: "Give this role one more object",
  grow: "Click a part that the mask misses",
  trim: "Click a part that the mask should leave out",
};
const CONTROL_STATUS_LABELS = { controlling: "in control", watching: "watching", available: "watching" };

const getElement = (id) => document.getElementById(id);
const canvas = getElement("view");
const overlayImage = new Image();
const state = { masks: [], roles: [], fields: [], buttons: [] }; // The latest value of each key from the server.

let socket = null;
let displayedFrame = null; // { sequenceNumber, image }
let maskLayer = null; // A canvas that caches the rendered masks.
let gesture = null; // The click or drag in progress: { start, end, sequenceNumber, clientX, clientY }.
let selectedRole = null;
let selectedTool = "select";

const hasControl = () => state.control_status === "controlling";

// Connection

function connect() {
  const protocol = location.protocol.replace("http", "ws");
  socket = new WebSocket(`${protocol}//${location.host}/socket${location.search}`);
  socket.onmessage = (event) => applyUpdate(JSON.parse(event.data));
  socket.onclose = () => {
    getElement("controls").disabled = true;
    Object.assign(getElement("control-status"), { className: "", textContent: "disconnected" });
    setTimeout(connect, RECONNECT_DELAY_MS);
  };
}

function sendMessage(type, payload) {
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...payload }));
}

// The server debounces the buttons. They are disabled here at once, until it sends their state again.
function sendDebouncedMessage(type, payload) {
  sendMessage(type, payload);
  state.buttons = state.buttons.map((button) => ({ ...button, is_enabled: false }));
  renderControls();
}

function applyUpdate({ frame, ...changes }) {
  const isNewItem = "item_version" in changes && changes.item_version !== state.item_version;
  const areMasksCleared = state.masks.length > 0 && changes.masks?.length === 0;
  Object.assign(state, changes);
  if (isNewItem || areMasksCleared) {
    selectedRole = state.roles[0];
    selectedTool = "select";
    gesture = null;
  }
  if ("masks" in changes) maskLayer = null;
  if (changes.overlay) overlayImage.src = changes.overlay;
  if (Object.keys(changes).length > 0) renderControls(isNewItem);
  if (frame) displayFrame(frame);
  else drawCanvas();
}

// DOM helpers

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Recreates the children only when the keys change, so that an update never replaces a button during a press.
function syncChildren(parent, items, { getKey = String, create, update }) {
  const keys = JSON.stringify(items.map(getKey));
  if (parent.dataset.keys !== keys) {
    parent.replaceChildren(...items.map(create));
    parent.dataset.keys = keys;
  }
  items.forEach((item, index) => update?.(parent.children[index], item));
}

// Camera view

function getRoleColor(role) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${role}`).trim();
}

// The encoding is row-major run lengths that alternate between 0 and 1, and start with 0.
function decodeMask(encodedMask, pixelCount) {
  const mask = new Uint8Array(pixelCount);
  let start = 0;
  for (const [runIndex, runLength] of encodedMask.split(" ").entries()) {
    const end = start + Number(runLength);
    mask.fill(runIndex % 2, start, end);
    start = end;
  }
  return mask;
}

function renderMaskLayer(width, height) {
  const imageData = new ImageData(width, height);
  const pixels = new Uint32Array(imageData.data.buffer); // RGBA, little-endian.
  for (const { role, encoded_mask: encodedMask } of state.masks) {
    const [red, green, blue] = getRoleColor(role).match(/\w\w/g).map((hex) => parseInt(hex, 16));
    const color = (blue << 16) | (green << 8) | red;
    const mask = decodeMask(encodedMask, pixels.length);
    for (let index = 0; index < mask.length; index++) {
      if (!mask[index]) continue;
      const isInterior = mask[index - 1] && mask[index + 1] && mask[index - width] && mask[index + width];
      const alpha = isInterior ? MASK_FILL_ALPHA : MASK_EDGE_ALPHA;
      pixels[index] = (alpha << 24) | color;
    }
  }
  const layer = createElement("canvas", { width, height });
  layer.getContext("2d").putImageData(imageData, 0, 0);
  return layer;
}

function drawCanvas() {
  if (!displayedFrame) return;
  const { naturalWidth: width, naturalHeight: height } = displayedFrame.image;
  if (canvas.width !== width || canvas.height !== height) {
    Object.assign(canvas, { width, height });
    maskLayer = null;
  }
  const context = canvas.getContext("2d");
  context.drawImage(displayedFrame.image, 0, 0);
  if (state.overlay && !state.is_running && overlayImage.complete) {
    context.globalAlpha = OVERLAY_OPACITY;
    context.drawImage(overlayImage, 0, 0, width, height);
    context.globalAlpha = 1;
  }
  if (state.masks.length > 0) {
    maskLayer ??= renderMaskLayer(width, height);
    context.drawImage(maskLayer, 0, 0);
  }
  if (gesture?.end) {
    const [left, top] = gesture.start;
    const [right, bottom] = gesture.end;
    context.strokeStyle = getRoleColor(selectedRole);
    context.strokeRect(left * width, top * height, (right - left) * width, (bottom - top) * height);
  }
}

async function displayFrame({ sequence_number: sequenceNumber, images: [baseUrl, ...insetUrls] }) {
  const image = createElement("img", { src: baseUrl });
  await image.decode().catch(() => {});
  displayedFrame = { sequenceNumber, image };
  const insets = getElement("insets");
  for (const [index, url] of insetUrls.entries()) {
    if (!insets.children[index]) insets.append(createElement("img", { alt: "" }));
    insets.children[index].src = url;
  }
  canvas.dataset.frame = sequenceNumber;
  drawCanvas();
  sendMessage("frame_drawn");
}

// Controls

function createChoiceButton(name, onSelect) {
  const onclick = () => {
    onSelect();
    renderControls();
  };
  return createElement("button", { id: name, onclick }, name);
}

function getRoleClassName(role) {
  const masks = state.masks.filter((mask) => mask.role === role);
  if (masks.length === 0) return "";
  return masks.every((mask) => mask.status === "ok") ? "ok" : "invalid";
}

function renderClickTools() {
  if (!state.roles.includes(selectedRole)) selectedRole = state.roles[0];
  getElement("click-tools").hidden = state.roles.length === 0;
  syncChildren(getElement("roles"), state.roles, {
    create: (role) => createChoiceButton(role, () => (selectedRole = role)),
    update: (button, role) => {
      button.className = getRoleClassName(role);
      button.style.setProperty("--role-color", `var(--${role})`);
      button.ariaPressed = role === selectedRole;
    },
  });
  syncChildren(getElement("tools"), Object.keys(TOOL_DESCRIPTIONS), {
    create: (tool) => createChoiceButton(tool, () => (selectedTool = tool)),
    update: (button, tool) => {
      button.title = TOOL_DESCRIPTIONS[tool];
      button.ariaPressed = tool === selectedTool;
    },
  });
}

function createInput({ options, maximum }) {
  if (options) {
    const onchange = () => sendDebouncedMessage("debounce"); // The list of options can cover a button.
    return createElement("select", { onchange }, ...options.map((option) => createElement("option", {}, option)));
  }
  if (maximum !== null) return createElement("input", { type: "range", max: maximum });
  return createElement("input", { maxLength: MAX_FIELD_LENGTH, autocomplete: "off" });
}

function createField(field) {
  const input = createInput(field);
  input.name = field.name;
  input.oninput = () => sendMessage("set_field", { name: field.name, value: input.value });
  return createElement("label", {}, createElement("span", {}, field.label), input);
}

function renderFields(isNewItem) {
  syncChildren(getElement("fields"), state.fields, {
    getKey: (field) => [field.name, field.options, field.maximum],
    create: createField,
    update: (label, field) => {
      const [caption, input] = label.children;
      caption.textContent = field.label;
      input.disabled = state.is_running;
      const isEditing = input === document.activeElement && hasControl() && !state.is_running && !isNewItem;
      if (!isEditing) input.value = field.value || field.options?.[0] || "";
    },
  });
  syncChildren(getElement("examples"), state.examples ?? [], {
    create: (prompt) => {
      const onclick = () => sendMessage("set_field", { name: "text", value: prompt });
      return createElement("button", { onclick }, prompt);
    },
  });
}

function renderButtons() {
  syncChildren(getElement("buttons"), state.buttons, {
    getKey: (button) => button.name,
    create: ({ name }) => {
      const onclick = () => sendDebouncedMessage("press_button", { name });
      return createElement("button", { id: name, onclick });
    },
    update: (element, button) => {
      element.textContent = button.label;
      element.disabled = !button.is_enabled;
      element.className = button.is_primary ? "primary" : "";
    },
  });
}

function renderText() {
  const latencies = Object.entries(state.latency_ms ?? {}).map(([name, latencyMs]) => `${name} ${latencyMs} ms`);
  getElement("title").textContent = state.title ?? "";
  getElement("progress").textContent = state.progress ?? "";
  getElement("validation-error").textContent = state.validation_error ?? "";
  getElement("instruction").hidden = !state.mode;
  getElement("mode").textContent = state.mode?.toUpperCase() ?? "";
  getElement("prompt").textContent = state.prompt ?? "";
  getElement("latency").textContent = latencies.join(" · ");
  getElement("status").textContent = state.status?.text ?? "";
  getElement("status").className = state.status?.kind ?? "";
}

function renderControlStatus() {
  getElement("control-status").textContent = CONTROL_STATUS_LABELS[state.control_status];
  getElement("control-status").className = state.control_status;
  getElement("take-control").hidden = state.control_status !== "available";
  getElement("controls").disabled = !hasControl();
  document.body.classList.toggle("running", Boolean(state.is_running));
}

// A new episode, trial or layout (`isNewItem`) also overwrites the field that has the focus.
function renderControls(isNewItem = false) {
  renderClickTools();
  renderFields(isNewItem);
  renderButtons();
  renderText();
  renderControlStatus();
}

// Pointer input

// Returns [x, y] as fractions of the image, which the canvas shows letterboxed.
function getImageCoordinates({ clientX, clientY }) {
  const bounds = canvas.getBoundingClientRect();
  const scale = Math.min(bounds.width / canvas.width, bounds.height / canvas.height);
  const offsetX = clientX - bounds.left - bounds.width / 2;
  const offsetY = clientY - bounds.top - bounds.height / 2;
  return [0.5 + offsetX / (scale * canvas.width), 0.5 + offsetY / (scale * canvas.height)];
}

function beginGesture(event) {
  const start = getImageCoordinates(event);
  const isOutsideImage = start.some((fraction) => fraction < 0 || fraction > 1);
  const isPrimaryButton = event.button === 0;
  if (!displayedFrame || !selectedRole || !hasControl() || !isPrimaryButton || isOutsideImage) return;
  gesture = { start, sequenceNumber: displayedFrame.sequenceNumber, clientX: event.clientX, clientY: event.clientY };
  canvas.setPointerCapture(event.pointerId);
}

function updateGesture(event) {
  if (!gesture || selectedTool === "trim" || selectedTool === "grow") return;
  if (Math.hypot(event.clientX - gesture.clientX, event.clientY - gesture.clientY) < DRAG_THRESHOLD_PX) return;
  gesture.end = getImageCoordinates(event).map((fraction) => Math.min(Math.max(fraction, 0), 1));
  drawCanvas();
}

function endGesture() {
  if (!gesture) return;
  sendMessage("click", {
    sequence_number: gesture.sequenceNumber,
    role: selectedRole,
    tool: selectedTool,
    coordinates: [...gesture.start, ...(gesture.end ?? [])],
  });
  const needsGoal = state.roles.includes("goal") && !state.masks.some((mask) => mask.role === "goal");
  if (needsGoal && selectedRole === "target" && selectedTool === "select") selectedRole = "goal";
  gesture = null;
  renderControls();
  drawCanvas();
}

// Event handlers

const sendStop = () => sendMessage("stop");

canvas.onpointerdown = beginGesture;
canvas.onpointermove = updateGesture;
canvas.onpointerup = endGesture;
canvas.onpointercancel = () => (gesture = null);
overlayImage.onload = drawCanvas;
getElement("stop").onpointerdown = sendStop; // Does not wait for the release.
getElement("stop").onclick = sendStop; // For the keyboard.
getElement("take-control").onclick = () => sendMessage("take_control");
getElement("buttons").onpointerdown = (event) => {
  // A click on a disabled button reaches the container, and belongs to the same burst as the click before it.
  if (event.target === event.currentTarget) sendDebouncedMessage("debounce");
};
getElement("buttons").onkeydown = (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
};
addEventListener("keydown", (event) => {
  if (event.key === "Escape") sendStop();
});

connect();
setInterval(() => sendMessage("heartbeat"), HEARTBEAT_INTERVAL_MS);
