import type { Command } from 'commander';
import type { TreeNode, TreeView } from '../domain/http/views.js';
import { print, printTable } from './output.js';
import { apiOf, withServerFlags } from './settings.js';

const maxIndent = 60;

function rowsOf(nodes: readonly TreeNode[]): (string | number)[][] {
  const byId = new Map(nodes.map((node) => [node.sandboxId, node]));
  const stack = nodes.filter((node) => !byId.has(node.parentId ?? '')).map((node) => ({ node, branch: '', trunk: '' }));
  const rows = [];
  for (let next = stack.pop(); next; next = stack.pop()) {
    const { node, branch, trunk } = next;
    rows.push([
      branch.slice(-maxIndent) + node.sandboxId,
      node.state,
      node.hostId ?? '-',
      node.level ?? '-',
      node.recoveryCount,
      node.reward ?? '-',
    ]);
    const children = node.childIds.flatMap((id) => byId.get(id) ?? []);
    for (const [fromLast, child] of children.toReversed().entries()) {
      stack.push({
        node: child,
        branch: trunk + (fromLast ? '├─ ' : '└─ '),
        trunk: trunk.slice(-maxIndent) + (fromLast ? '│  ' : '   '),
      });
    }
  }
  return rows;
}

export function addTreeCommand(program: Command): void {
  withServerFlags(program.command('tree <id>'))
    .description('show the whole fork tree of a sandbox, ended ones included')
    .action(async (id: string, _options, command: Command) => {
      const tree = await apiOf(command).call<TreeView>(
        'GET',
        `/coppice/v1/sandboxes/${encodeURIComponent(id)}/tree?details=true`,
      );
      print(command, tree, () =>
        printTable([['SANDBOX', 'STATE', 'HOST', 'CHECKPOINT', 'RECOVERIES', 'REWARD'], ...rowsOf(tree.nodes)]),
      );
    });
}
