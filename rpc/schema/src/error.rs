//! Why a type has no shape.

use std::{
    fmt::{self, Display},
    iter,
};

use crate::graph::{Graph, Id, Kind, Node, Place, ROOT, reachable};

/// A type whose encoding cannot be derived, or that postcard cannot carry.
#[derive(Clone, Debug)]
pub struct Underivable {
    root: &'static str,
    /// Such as `.legs[].side::Buy`.
    path: String,
    culprit: &'static str,
    cause: Cause,
}

#[derive(Clone, Debug)]
pub(crate) enum Cause {
    SelfDescribing(&'static str),
    UnknownLength,
    OneSided(String),
    // A version tag excuses the rest.
    Unreadable(String),
    Unwritable(String),
    Varies,
    Hidden,
}

impl Underivable {
    pub(crate) fn at(graph: &Graph, node: Id, cause: Cause) -> Self {
        Self::along(graph, &path_to(node, |node| graph[node].found_at), node, cause)
    }

    pub(crate) fn along(graph: &Graph, path: &[Place], node: Id, cause: Cause) -> Self {
        let name = |node: Id| graph[node].rust.map(|(name, _)| name);
        let outwards = iter::once(node).chain(path.iter().rev().map(|at| at.node));
        // Serde's derive has helper types, such as `__Field`, that the user has never seen.
        let culprit = outwards.filter_map(name).find(|name| !name.contains("::__"));
        let root = name(ROOT).unwrap_or_default();
        let path = path.iter().map(|&at| step(graph, at)).collect();
        Self { root, path, culprit: culprit.unwrap_or(root), cause }
    }
}

fn path_to(node: Id, way: impl Fn(Id) -> Option<Place>) -> Vec<Place> {
    let mut path: Vec<_> = iter::successors(way(node), |at| way(at.node)).collect();
    path.reverse();
    path
}

fn step(graph: &Graph, at: Place) -> String {
    let node = &graph[at.node];
    let branch = &node.branches[at.branch];
    let variant = node.variant_name(at.branch).map(|name| format!("::{name}")).unwrap_or_default();
    match branch.field_name(at.part) {
        _ if node.kind == Some(Kind::Seq) => "[]".into(),
        Some(_) if !branch.complete => format!("{variant}.{}", branch.fields[at.part]),
        Some(field) => format!("{variant}.{field}"),
        None if branch.complete && branch.parts.len() == 1 => variant,
        None => format!("{variant}.{}", at.part),
    }
}

/// Refuses what is unknown or unchecked, unless it lies within a type that has a version tag.
pub(crate) fn require_tags(graph: &Graph) -> Result<(), Underivable> {
    let (mut untagged, ways) = reachable(graph, |node, _| node.tag.is_none());
    untagged.retain(|&node| graph[node].tag.is_none());
    let own = untagged.iter().find_map(|&node| Some((node, own_trouble(&graph[node])?)));
    let hides_parts = |&&node: &&Id| {
        let node = &graph[node];
        let mut branches = node.branches.iter();
        branches.any(|b| !b.complete && !b.parts.is_empty() && !b.is_impossible(graph))
    };
    match own.or_else(|| Some((*untagged.iter().find(hides_parts)?, Cause::Hidden))) {
        Some((node, cause)) => {
            Err(Underivable::along(graph, &path_to(node, |node| ways[node]), node, cause))
        }
        None => Ok(()),
    }
}

fn own_trouble(node: &Node) -> Option<Cause> {
    if node.varies {
        return Some(Cause::Varies);
    }
    if let Some(Err(why)) = &node.written {
        return Some(Cause::Unwritable(why.clone()));
    }
    let why = (0..node.branches.len()).find_map(|branch| node.refusal(branch))?;
    Some(Cause::Unreadable(why.into()))
}

impl Display for Underivable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` cannot be sent", self.root)?;
        if !self.path.is_empty() {
            write!(f, " because of `{}` at `{}`", self.culprit, self.path)?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const TAG: &str = "Give it a version tag: wrap it in `Versioned<_, 1>`, or put \
            `#[serde(rename = \"Name@1\")]` on it or on a type around it (serde ignores that name \
            beside `from`, `try_from` and `transparent`)";
        match self {
            Self::SelfDescribing(request) => write!(
                f,
                "it asks for {request}, as serde's `untagged`, `tag` and `flatten` do, and that \
                 needs a self-describing format. Use a plain enum or a nested struct, or send it \
                 as a string"
            ),
            Self::UnknownLength => f.write_str(
                "it writes a sequence or map without its length, as serde's `flatten` does. \
                 Collect the elements first",
            ),
            Self::OneSided(how) => write!(
                f,
                "its `Serialize` and `Deserialize` disagree: {how}. Remove `skip_serializing`, \
                 `skip_deserializing` and `skip_serializing_if`, put skipped variants last, and \
                 make `rename`, `serialize_with` or a hand-written impl the same in both directions"
            ),
            Self::Unreadable(why) => write!(f, "no sample of it could be built ({why}). {TAG}"),
            Self::Unwritable(why) => write!(f, "no sample of it could be written ({why}). {TAG}"),
            Self::Varies => write!(f, "what it reads depends on the values it has read. {TAG}"),
            Self::Hidden => write!(
                f,
                "one of its fields cannot be built, which hides those after it. Use a struct with \
                 named fields, or put that field last. Or: {TAG}"
            ),
        }
    }
}

impl std::error::Error for Underivable {}
