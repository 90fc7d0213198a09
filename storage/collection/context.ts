import type { Retention } from '../../domain/collection.js';
import type { Catalog } from '../catalog/catalog.js';

export interface CollectorOptions {
  readonly isSandboxOpen: (sandboxId: string, parentId: string | undefined) => Promise<boolean>;
  readonly isWorkflowOpen: (workflowId: string) => Promise<boolean>;
  readonly isMounted: (volumeVersion: string) => Promise<boolean>;
  readonly retention?: Retention;
  /** Records in one page, and objects in one batch. They bound the memory that a collection takes. */
  readonly sizes?: { readonly page: number; readonly batch: number };
  readonly signal?: AbortSignal;
}

export interface Context extends CollectorOptions {
  readonly catalog: Catalog;
  /** Counts what it would delete, and deletes nothing. */
  readonly isDryRun: boolean;
}

export const sizesOf = ({ sizes }: CollectorOptions) => sizes ?? { page: 2000, batch: 100_000 };
