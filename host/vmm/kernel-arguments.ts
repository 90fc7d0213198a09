/** For every guest. Those named `coppice_` are for the agent, to which the kernel hands them as variables. */
export const commonKernelArguments = [
  'console=ttyS0',
  'quiet',
  'panic=-1',
  'pci=off',
  'init_on_alloc=0',
  'nowatchdog',
  'cryptomgr.notests',
  'i8042.noaux',
  'i8042.nomux',
  'i8042.dumbkbd',
  'net.ifnames=0',
  'coppice_gateway=1',
];
