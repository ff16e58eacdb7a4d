// Numbers as text.

const digits = (most) => new Intl.NumberFormat("en", { maximumFractionDigits: most }).format;
const [whole, tenths, hundredths] = [digits(0), digits(1), digits(2)];

export const count = (value) => (value < 100 ? tenths(value) : whole(value));
export const plural = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${count(100 * share)}%`;
export const duration = (seconds) =>
  seconds < 1 ? `${count(1000 * seconds)} ms` : `${hundredths(seconds)} s`;

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  return `${tenths(size / 1024 ** power)} ${units[power]}`;
}
