//! Compares what `Serialize` writes with what `Deserialize` reads.
//!
//! Only the root type is known to have a `Serialize`, so each sample is wrapped in a value of it.

use std::{iter, rc::Rc};

use crate::{
    error::{Cause, Underivable},
    graph::{FILLED, Graph, Id, Kind, Names, Place, ROOT, Value, candidates, reachable},
    leaf::Leaf,
    read::Reader,
    samples::{FULL_ROUND, varied},
    tracer::{Failure, Tracer},
    write::Written,
};

pub(crate) type RoundTrip = fn(Reader<'_>) -> Result<Written, Failure>;

/// How many of its samples each field is tried with, to set off a `skip_serializing_if`.
const SAMPLES_PER_FIELD: usize = 16;

pub(crate) fn check(tracer: &mut Tracer, round_trip: RoundTrip) -> Result<(), Underivable> {
    let (order, ways) = reachable(&tracer.graph, |_, branch| branch.sample().is_some());
    for node in order {
        for sample in samples_to_write(&tracer.graph, node) {
            let whole = wrap(&tracer.graph, &ways, node, sample);
            // A type that validates may refuse the combination, and then nothing is learnt.
            if let Ok(written) = tracer.run(ROOT, &whole, None, round_trip) {
                Comparison { graph: &mut tracer.graph, path: Vec::new() }.node(ROOT, &written)?;
            }
        }
    }
    Ok(())
}

fn samples_to_write(graph: &Graph, id: Id) -> Vec<Rc<Value>> {
    let node = &graph[id];
    // Those are written as parts of their parents.
    if id != ROOT && matches!(node.kind, Some(Kind::Leaf(_))) {
        return Vec::new();
    }
    let mut all = Vec::new();
    for base in node.samples() {
        let parts = &node.branches[base.branch].parts;
        let choices = |&part: &Id| graph[part].samples().take(SAMPLES_PER_FIELD);
        let rounds = parts.iter().map(|part| choices(part).count()).max().unwrap_or(0);
        let rounds = (0..rounds).map(|round| {
            let picks = iter::zip(parts, &base.parts);
            let picks = picks.map(|(part, usual)| choices(part).nth(round).unwrap_or(usual));
            Value::new(base.branch, picks.cloned().collect())
        });
        all.push(base.clone());
        all.extend(rounds.chain([varied(graph, id, base.branch, FULL_ROUND)]));
    }
    all.dedup();
    all
}

fn wrap(graph: &Graph, ways: &[Option<Place>], mut node: Id, mut value: Rc<Value>) -> Rc<Value> {
    while let Some(at) = ways[node] {
        let around =
            graph[at.node].branches[at.branch].sample().expect("ways lead through samples");
        let mut parts = around.parts.clone();
        parts[at.part] = value;
        (node, value) = (at.node, Value::new(at.branch, parts));
    }
    value
}

struct Comparison<'a> {
    graph: &'a mut Graph,
    path: Vec<Place>,
}

type Outcome = Result<(), Underivable>;

impl Comparison<'_> {
    fn node(&mut self, id: Id, written: &Written) -> Outcome {
        let node = &mut self.graph[id];
        if let Written::Failed(why) = written {
            // The words of serde's derive for a variant with `skip_serializing`.
            if why.starts_with("the enum variant") && why.ends_with("cannot be serialized") {
                return self.disagree(id, format!("{why}, but can be read"));
            }
            node.written.get_or_insert_with(|| Err(why.clone()));
            return Ok(());
        }
        node.written = Some(Ok(()));
        match (node.kind.unwrap_or(Kind::Product), written) {
            (_, Written::UnknownLength) => self.refuse(id, Cause::UnknownLength),
            _ if node.varies => Ok(()),
            (Kind::Product, _) => self.branch(id, 0, written),
            (Kind::Leaf(read), Written::Leaf(leaf)) if read == *leaf => Ok(()),
            (Kind::Leaf(Leaf::Bytes), Written::Leaf(Leaf::Str)) => Ok(()),
            (Kind::Leaf(Leaf::Bytes), Written::Seq(elements)) if are_bytes(elements) => Ok(()),
            (Kind::Option, Written::Option(inner)) => {
                inner.iter().try_for_each(|inner| self.branch(id, FILLED, inner))
            }
            (Kind::Seq, Written::Seq(elements)) => {
                elements.iter().try_for_each(|element| self.branch(id, FILLED, element))
            }
            (Kind::Enum(names), Written::Variant(index, name, fields)) => {
                let index = *index as usize;
                let count = node.branches.len();
                if index >= count || !is_among(name, candidates(names, count, index)) {
                    let how = format!("`{name}` is written as variant {index} but not read as it");
                    return self.disagree(id, how);
                }
                node.branches[index].written_variant = Some(name);
                self.branch(id, index, fields)
            }
            (_, Written::Fields(fields)) if fields.len() == 1 => self.node(id, &fields[0].1),
            (kind, _) => self.mismatch(id, written, describe_read(kind)),
        }
    }

    fn branch(&mut self, node: Id, branch: usize, written: &Written) -> Outcome {
        let known = &mut self.graph[node].branches[branch];
        let (count, names) = (known.parts.len(), known.fields);
        let place = |part| Place { node, branch, part };
        match written {
            _ if known.sample().is_none() => Ok(()),
            _ if count == 1 && names.is_empty() => self.part(place(0), written),
            Written::Skipped(field) => {
                self.disagree(node, format!("`{field}` is not always written"))
            }
            Written::Fields(fields) if fields.len() == count => {
                if known.written_fields.is_empty() {
                    known.written_fields = fields.iter().map_while(|(name, _)| *name).collect();
                }
                fields.iter().enumerate().try_for_each(|(part, (name, field))| {
                    let read = candidates(names, count, part);
                    match name {
                        Some(name) if !read.is_empty() && !is_among(name, read) => {
                            self.mismatch_of_names(node, name, read[0])
                        }
                        _ => self.part(place(part), field),
                    }
                })
            }
            Written::Fields(fields)
                if !names.is_empty() && fields.iter().all(|f| f.0.is_some()) =>
            {
                let written: Vec<_> = fields.iter().filter_map(|(name, _)| *name).collect();
                let (written, read) = (written.join(", "), names.join(", "));
                self.disagree(node, format!("it writes {{{written}}} and reads {{{read}}}"))
            }
            Written::Failed(_) => self.node(node, written),
            _ if count == 1 => self.part(place(0), written),
            _ => self.mismatch(node, written, &format!("{count} fields")),
        }
    }

    fn part(&mut self, at: Place, written: &Written) -> Outcome {
        self.path.push(at);
        self.node(self.graph[at.node].branches[at.branch].parts[at.part], written)?;
        self.path.pop();
        Ok(())
    }

    fn mismatch_of_names(&self, node: Id, written: &str, read: &str) -> Outcome {
        self.disagree(node, format!("it writes `{written}` where it reads `{read}`"))
    }

    fn mismatch(&self, node: Id, written: &Written, read: &str) -> Outcome {
        self.disagree(node, format!("it writes {} and reads {read}", describe_written(written)))
    }

    fn disagree(&self, node: Id, how: String) -> Outcome {
        self.refuse(node, Cause::OneSided(how))
    }

    fn refuse(&self, node: Id, cause: Cause) -> Outcome {
        Err(Underivable::along(self.graph, &self.path, node, cause))
    }
}

fn are_bytes(elements: &[Written]) -> bool {
    elements.iter().all(|element| matches!(element, Written::Leaf(Leaf::BYTE)))
}

/// Allows for a `rename_all` in one direction only.
fn is_among(name: &str, names: Names) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| !matches!(c, '_' | '-')).map(|c| c.to_ascii_lowercase())
    }
    names.contains(&name) || names.iter().any(|other| letters(other).eq(letters(name)))
}

fn describe_read(kind: Kind) -> &'static str {
    match kind {
        Kind::Leaf(leaf) => leaf.name(),
        Kind::Option => "an option",
        Kind::Seq => "a sequence",
        Kind::Product => "a struct",
        Kind::Enum(_) => "an enum",
    }
}

fn describe_written(written: &Written) -> String {
    let kind = match written {
        Written::Fields(fields) => return format!("{} fields", fields.len()),
        Written::Leaf(leaf) => Kind::Leaf(*leaf),
        Written::Option(_) => Kind::Option,
        Written::Seq(_) | Written::UnknownLength => Kind::Seq,
        Written::Variant(..) => Kind::Enum(&[]),
        Written::Skipped(_) | Written::Failed(_) => Kind::Product,
    };
    describe_read(kind).into()
}
