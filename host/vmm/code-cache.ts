/**
 * Room for an emulated guest's translated code, which takes memory only as it fills. QEMU throws all of it away when
 * it is full, and Docker, which needs several hundred MiB, then runs at a third of its speed.
 */
export const codeCacheMb = (guestMemoryMb: number): number => Math.min(512, Math.max(128, guestMemoryMb >> 1));
