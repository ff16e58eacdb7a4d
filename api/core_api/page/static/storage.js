// Values that last as long as the tab.

/** Servers under two prefixes of one proxy share an origin, so the path is part of the name. */
export function stored(name) {
  const item = `core:${location.pathname}:${name}`;
  return {
    get: () => sessionStorage.getItem(item),
    set: (value) => sessionStorage.setItem(item, value),
    forget: () => sessionStorage.removeItem(item),
  };
}
