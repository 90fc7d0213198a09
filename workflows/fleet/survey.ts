import { surveying } from '../shared/activity-options.js';

/** Has one control worker at a time run activities/survey.ts. Its activity is tried again for ever, so it never ends. */
export const surveyFleet = (): Promise<never> => surveying.surveyFleet();
