/**
 * Links in a folder that was uploaded. One that might lead out of the folder is unpacked *cut*: its text is kept inside
 * a name too long for any file, so whatever tries to follow it fails, and it can still be sent on as the link it was.
 */
import { existsSync, readlinkSync, statSync } from 'node:fs';
import { errnoOf } from '../domain/errors.js';

const cutMark = 'cut-link'.padEnd(256, '-');

/** Has no slash, so it stays in its folder even for code that joins paths as text. */
export const cutLink = (text: string): string => cutMark + text.replace(/[%/]/g, encodeURIComponent);

export const uncutLink = (text: string): string =>
  text.startsWith(cutMark) ? text.slice(cutMark.length).replace(/%25|%2F/g, decodeURIComponent) : text;

export const linkTextOf = (path: string): string => uncutLink(readlinkSync(path));

export const behindCutLink = 'is behind a link that leaves what was uploaded; put what it leads to in its place';

export function isBehindCutLink(path: string): boolean {
  try {
    statSync(path, { throwIfNoEntry: false });
    return false;
  } catch (error) {
    return errnoOf(error) === 'ENAMETOOLONG';
  }
}

/** What is behind a cut link may well exist for its owner, so it must not pass for absent. */
export function isPresent(path: string): boolean {
  if (existsSync(path)) return true;
  if (isBehindCutLink(path)) throw new Error(`${path} ${behindCutLink}`);
  return false;
}
