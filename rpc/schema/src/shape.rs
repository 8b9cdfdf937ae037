//! The graph, reduced to what matters on the wire.

use std::{
    collections::HashMap,
    hash::{Hash, Hasher},
};

use fnv::FnvHasher;

use crate::{
    graph::{FILLED, Graph, Id, Kind, ROOT},
    leaf::Leaf,
};

/// How a type is encoded. Types with equal shapes can read each other's values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// No two are alike, and they are in the order in which the first leads to them.
    pub(crate) items: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Item {
    pub form: Form,
    /// The names of the fields or variants, of the leaf, or the tag.
    pub labels: Vec<String>,
    pub children: Vec<usize>,
}

/// The numbers are part of every fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    Leaf = 0,
    Option = 1,
    Seq = 2,
    Tuple = 3,
    Struct = 4,
    Enum = 5,
    Tagged = 6,
    Unknown = 7,
}

impl Shape {
    /// A hash of the shape that is the same in every build and on every platform.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = FnvHasher::default();
        let number =
            |hash: &mut FnvHasher, number: usize| hash.write(&(number as u32).to_le_bytes());
        for item in &self.items {
            number(&mut hash, item.form as usize);
            number(&mut hash, item.labels.len());
            for label in &item.labels {
                number(&mut hash, label.len());
                hash.write(label.as_bytes());
            }
            number(&mut hash, item.children.len());
            item.children.iter().for_each(|&child| number(&mut hash, child));
        }
        hash.finish()
    }

    pub(crate) fn of(graph: &Graph) -> Self {
        // A node's own item is a wrapper, so that others can refer to it before it is lowered.
        let mut lowering = Lowering { graph, items: vec![item(Form::Tuple, [], []); graph.len()] };
        for (id, node) in graph.iter().enumerate() {
            let inner = lowering.node(id);
            lowering.items[id] = match node.tag {
                Some(tag) => item(Form::Tagged, [tag.into()], [inner]),
                None => item(Form::Tuple, [], [inner]),
            };
        }
        let mut items = lowering.items;
        for index in 0..items.len() {
            let children = items[index].children.iter().map(|&child| unwrapped(&items, child));
            items[index].children = children.collect();
        }
        Self { items: canonical(&items, unwrapped(&items, ROOT)) }
    }
}

fn item(form: Form, labels: impl Into<Vec<String>>, children: impl Into<Vec<usize>>) -> Item {
    Item { form, labels: labels.into(), children: children.into() }
}

struct Lowering<'a> {
    graph: &'a Graph,
    items: Vec<Item>,
}

impl Lowering<'_> {
    fn add(&mut self, item: Item) -> usize {
        self.items.push(item);
        self.items.len() - 1
    }

    fn node(&mut self, id: Id) -> usize {
        let node = &self.graph[id];
        let leaf = |leaf: Leaf| item(Form::Leaf, [leaf.name().into()], []);
        let lowered = match node.kind.unwrap_or(Kind::Product) {
            _ if node.varies => item(Form::Unknown, [], []),
            Kind::Leaf(Leaf::Bytes) => item(Form::Seq, [], [self.add(leaf(Leaf::BYTE))]),
            Kind::Leaf(other) => leaf(other),
            Kind::Option => item(Form::Option, [], [self.branch(id, FILLED)]),
            Kind::Seq => item(Form::Seq, [], [self.branch(id, FILLED)]),
            Kind::Product => return self.branch(id, 0),
            Kind::Enum(_) => {
                let variants = 0..node.branches.len();
                let labels = variants.clone().filter_map(|v| node.variant_name(v)).collect();
                let children = variants.map(|variant| self.branch(id, variant)).collect();
                Item { form: Form::Enum, labels, children }
            }
        };
        self.add(lowered)
    }

    fn branch(&mut self, node: Id, branch: usize) -> usize {
        let branch = &self.graph[node].branches[branch];
        if branch.is_impossible(self.graph) {
            return self.add(item(Form::Enum, [], []));
        }
        let mut children = branch.parts.clone();
        let mut labels: Vec<_> = (0..children.len()).map_while(|n| branch.field_name(n)).collect();
        if !branch.complete {
            labels.clear();
            children.push(self.add(item(Form::Unknown, [], [])));
        }
        let form = if labels.is_empty() { Form::Tuple } else { Form::Struct };
        self.add(Item { form, labels, children })
    }
}

/// Looks through newtypes. A ring of nothing else has no values, and has been lowered as such.
fn unwrapped(items: &[Item], mut index: usize) -> usize {
    while let (Form::Tuple, &[inner]) = (items[index].form, &items[index].children[..]) {
        index = inner;
    }
    index
}

/// Merges items that unfold alike, such as those of `T` and `Box<T>`, and numbers them from `root`.
fn canonical(items: &[Item], root: usize) -> Vec<Item> {
    let (mut class, mut count) = classify(items.iter().map(|item| (item.form, &item.labels)));
    loop {
        let children = |item: &Item| item.children.iter().map(|&c| class[c]).collect::<Vec<_>>();
        let (finer, more) = classify(items.iter().zip(&class).map(|(i, own)| (own, children(i))));
        if more == count {
            break;
        }
        (class, count) = (finer, more);
    }
    let (mut order, mut numbers) = (vec![root], HashMap::from([(class[root], 0)]));
    let mut merged = Vec::new();
    while let Some(&next) = order.get(merged.len()) {
        let mut item = items[next].clone();
        for child in &mut item.children {
            *child = *numbers.entry(class[*child]).or_insert_with(|| {
                order.push(*child);
                order.len() - 1
            });
        }
        merged.push(item);
    }
    merged
}

/// Gives equal keys the same number, and counts the numbers.
fn classify<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> (Vec<usize>, usize) {
    let mut numbers = HashMap::new();
    let classes = keys.map(|key| {
        let fresh = numbers.len();
        *numbers.entry(key).or_insert(fresh)
    });
    (classes.collect(), numbers.len())
}
