//! What is known about a type and the types in it.

use std::rc::Rc;

use crate::{leaf::Leaf, tracer::Probe};

pub(crate) type Id = usize;
pub(crate) type Names = &'static [&'static str];
pub(crate) type Graph = Vec<Node>;

pub(crate) const ROOT: Id = 0;
/// The branch of an option or a sequence that holds something.
pub(crate) const FILLED: usize = 1;

/// A type, as a choice between branches.
#[derive(Default)]
pub(crate) struct Node {
    /// `None` until the type asks for anything.
    pub kind: Option<Kind>,
    pub tag: Option<&'static str>,
    pub branches: Vec<Branch>,
    pub smallest: Option<Rc<Value>>,
    pub found_at: Option<Place>,
    /// Serde does not reveal the type in an option or a newtype. Such a node has no name and no
    /// probe, and is reached through the place where it was found.
    pub rust: Option<(&'static str, Probe)>,
    /// What it asks for depends on the values that it has read.
    pub varies: bool,
    /// It refused the plainest sample, so its parts cannot be chosen freely.
    pub validates: bool,
    /// Whether it has values that could not be built. Otherwise, what is not built cannot exist.
    pub doubtful: bool,
    /// `Ok` once `Serialize` has written any sample.
    pub written: Option<Result<(), String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// A branch for each sample.
    Leaf(Leaf),
    Option,
    /// Also a map, whose filled branch has two parts.
    Seq,
    /// One branch: a struct, tuple, newtype or unit.
    Product,
    Enum(Names),
}

/// Parts that follow each other on the wire.
#[derive(Default)]
pub(crate) struct Branch {
    pub parts: Vec<Id>,
    /// There are no parts beyond those found.
    pub complete: bool,
    /// Empty unless it is a struct. Serde lists aliases among them, in no telling order.
    pub fields: Names,
    pub written_fields: Vec<&'static str>,
    pub written_variant: Option<&'static str>,
    pub state: State,
}

#[derive(Default)]
pub(crate) enum State {
    #[default]
    Untried,
    Built(Rc<Value>),
    /// No value of this part is known.
    Blocked(Id),
    Refused(String),
}

#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub node: Id,
    pub branch: usize,
    pub part: usize,
}

/// The recipe for a sample. A part that is left out is the smallest of its type.
#[derive(PartialEq, Eq)]
pub(crate) struct Value {
    pub size: usize,
    pub branch: usize,
    pub parts: Vec<Rc<Value>>,
}

impl Value {
    pub(crate) fn new(branch: usize, parts: Vec<Rc<Value>>) -> Rc<Self> {
        let size = parts.iter().fold(1_usize, |size, part| size.saturating_add(part.size));
        Rc::new(Self { size, branch, parts })
    }
}

impl Node {
    pub(crate) fn samples(&self) -> impl Iterator<Item = &Rc<Value>> {
        self.branches.iter().filter_map(Branch::sample)
    }

    /// Why this branch has no sample, if that leaves something unknown or unchecked.
    pub(crate) fn refusal(&self, branch: usize) -> Option<&str> {
        let State::Refused(why) = &self.branches[branch].state else { return None };
        let matters = match self.kind {
            Some(Kind::Leaf(_)) => self.smallest.is_none(),
            Some(Kind::Option | Kind::Seq) => branch == FILLED,
            // A variant that is refused unread, as Windows strings are on Unix, cannot be misread.
            Some(Kind::Enum(_)) if self.branches[branch].parts.is_empty() => {
                self.smallest.is_none()
            }
            _ => true,
        };
        matters.then_some(why)
    }

    pub(crate) fn variant_name(&self, branch: usize) -> Option<String> {
        let Some(Kind::Enum(names)) = self.kind else { return None };
        let written = self.branches[branch].written_variant;
        Some(label(candidates(names, self.branches.len(), branch), written))
    }
}

impl Branch {
    pub(crate) fn sample(&self) -> Option<&Rc<Value>> {
        match &self.state {
            State::Built(value) => Some(value),
            _ => None,
        }
    }

    pub(crate) fn field_name(&self, part: usize) -> Option<String> {
        let names = candidates(self.fields, self.parts.len(), part);
        (!names.is_empty()).then(|| label(names, self.written_fields.get(part).copied()))
    }

    /// It holds something like an empty enum.
    pub(crate) fn is_impossible(&self, graph: &Graph) -> bool {
        matches!(self.state, State::Blocked(part) if !graph[part].doubtful)
    }
}

/// The names that item `index` of `count` may have. There are several only if there are aliases.
pub(crate) fn candidates(names: Names, count: usize, index: usize) -> Names {
    names.get(index..=index + names.len().saturating_sub(count)).unwrap_or_default()
}

fn label(candidates: Names, written: Option<&str>) -> String {
    match written {
        Some(name) if candidates.len() > 1 => name.into(),
        _ => candidates.join("/"),
    }
}

/// The nodes that the root leads to through open branches, nearest first, and the way to each.
pub(crate) fn reachable(
    graph: &Graph,
    is_open: impl Fn(&Node, &Branch) -> bool,
) -> (Vec<Id>, Vec<Option<Place>>) {
    let (mut order, mut ways) = (vec![ROOT], vec![None; graph.len()]);
    let mut next = 0;
    while let Some(&node) = order.get(next) {
        next += 1;
        let branches = graph[node].branches.iter().enumerate();
        for (branch, Branch { parts, .. }) in branches.filter(|(_, b)| is_open(&graph[node], b)) {
            for (part, &child) in parts.iter().enumerate() {
                if child != ROOT && ways[child].is_none() {
                    ways[child] = Some(Place { node, branch, part });
                    order.push(child);
                }
            }
        }
    }
    (order, ways)
}
