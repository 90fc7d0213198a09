const edges = [0, 1, 0x7f, 0x80, 0xff, 0x4000, 0xffff, 0x10000, 2 << 20, 0x7fffffff, 0x80000000, 0xffffffff];

function overwritten(data, at, bytes) {
  bytes.copy(data, at);
  return data;
}

/** Returns a function that gives a copy of valid bytes with one to four faults. */
export function mutator(random) {
  const below = (limit) => Math.floor(random() * limit);
  const noise = (length) => Buffer.from(Array.from({ length }, () => below(256)));
  const faults = [
    (data, at) => data.subarray(0, at),
    (data, at) => Buffer.concat([data.subarray(0, at), data.subarray(at + 1 + below(16))]),
    (data, at) => Buffer.concat([data.subarray(0, at), noise(1 + below(16)), data.subarray(at)]),
    (data, at) => Buffer.concat([data.subarray(0, at), data.subarray(below(at))]),
    (data, at) => overwritten(data, at, Buffer.of(data[at] ^ (1 << below(8)))),
    (data, at) => overwritten(data, at, noise(1 + below(8))),
    (data, at) => overwritten(data, at, Buffer.from(Uint32Array.of(edges[below(edges.length)]).buffer)),
  ];
  return (valid) => {
    let data = Buffer.from(valid);
    for (let left = 1 + below(4); left > 0; left--) data = faults[below(faults.length)](data, below(data.length));
    return data;
  };
}
