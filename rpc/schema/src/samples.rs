//! Makes new samples out of those that have been accepted.

use std::rc::Rc;

use crate::graph::{FILLED, Graph, Id, Kind, Value};

/// In these rounds every choice is the round's number, which reaches each sample of a leaf.
const UNIFORM_ROUNDS: usize = 24;
/// The rest mix their choices, for rules such as `low < high`.
pub(crate) const ROUNDS: usize = 96;
/// Every option is filled, every sequence has two elements, and no leaf is empty.
pub(crate) const FULL_ROUND: usize = 1;

const LENGTHS: [usize; 8] = [1, 2, 3, 4, 16, 20, 32, 64];
/// Sequences of large elements stay short, or nested ones would multiply.
const MAX_REPEATED: usize = 64;
/// How many values in each part are varied. It ends recursion.
const VARIED_PER_PART: usize = 16;

/// The smallest sample of each part, as far as they have one.
pub(crate) fn smallest_parts(graph: &Graph, node: Id, branch: usize) -> Vec<Rc<Value>> {
    let parts = &graph[node].branches[branch].parts;
    parts.iter().map_while(|&part| graph[part].smallest.clone()).collect()
}

pub(crate) fn varied(graph: &Graph, node: Id, branch: usize, round: usize) -> Rc<Value> {
    let mut mixer = Mixer { graph, round, state: round as u64, left: 0 };
    mixer.branch(node, branch, true)
}

struct Mixer<'a> {
    graph: &'a Graph,
    round: usize,
    state: u64,
    left: usize,
}

impl Mixer<'_> {
    fn choose(&mut self, among: usize) -> usize {
        if self.round < UNIFORM_ROUNDS {
            return self.round % among;
        }
        // Knuth's generator, spelt out so that every build accepts the same types.
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.state >> 33) as usize % among
    }

    fn branch(&mut self, node: Id, branch: usize, is_top: bool) -> Rc<Value> {
        let node = &self.graph[node];
        let known = &node.branches[branch];
        let parts = known.parts.iter().map_while(|&part| {
            if is_top {
                self.left = VARIED_PER_PART;
            }
            self.value(part)
        });
        let mut parts: Vec<_> = parts.collect();
        if node.kind == Some(Kind::Seq) && branch == FILLED && known.complete {
            let size = parts.iter().fold(1, |size, part| part.size.max(size));
            let elements = LENGTHS[self.choose(LENGTHS.len())].min(MAX_REPEATED.div_ceil(size));
            let len = parts.len() * elements;
            parts = parts.iter().cycle().take(len).cloned().collect();
        }
        Value::new(branch, parts)
    }

    fn value(&mut self, id: Id) -> Option<Rc<Value>> {
        let node = &self.graph[id];
        let smallest = node.smallest.as_ref()?;
        if self.left == 0 {
            return Some(smallest.clone());
        }
        self.left -= 1;
        let samples: Vec<_> = node.samples().take(UNIFORM_ROUNDS).collect();
        let sample = samples[self.choose(samples.len())];
        Some(if node.validates { sample.clone() } else { self.branch(id, sample.branch, false) })
    }
}
