// Helpers for building elements. A string always becomes a text node, and is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** Make an element. `name` is a tag with any classes, such as "p.muted". */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length) made.classList.add(...classes);
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

export const button = (name, label, onclick) => element(name, { type: "button", onclick }, label);

/** Set a node's text only if it differs, which keeps a selection and a screen reader's place. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Show a message, or hide its element if it is empty. */
export function showText(node, text) {
  setText(node, text);
  node.hidden = !text;
}

export function copyButton(name, label, getText) {
  const made = button(name, label, async () => {
    try {
      await navigator.clipboard.writeText(getText());
      made.textContent = "Copied";
      setTimeout(() => (made.textContent = label), 1500);
    } catch {
      // Browsers offer the clipboard only over HTTPS and on localhost.
      byId("copy-text").value = getText();
      byId("copy-dialog").showModal();
      byId("copy-text").select();
    }
  });
  return made;
}
