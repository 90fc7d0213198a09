/** Text from a caller, a guest or a model, on its way to something that takes only UTF-8 of a bounded size. */

export const isWellFormed = (text: string): boolean => !/\p{Surrogate}/u.test(text);

/** JSON can hold half of a surrogate pair, and `slice` can make one. UTF-8 has no form for it. */
export const wellFormed = (text: string): string => text.replace(/\p{Surrogate}/gu, '\ufffd');

const gap = ' … ';

/** Well formed, and no longer than that. Both ends stay, since a message often ends with its cause. */
export function abridged(text: string, maxLength: number): string {
  const half = Math.floor((maxLength - gap.length) / 2);
  return wellFormed(text.length <= maxLength ? text : text.slice(0, half) + gap + text.slice(-half));
}
