//! Finds every type within a type, and a sample for every branch that can have one.

use std::{
    collections::{HashMap, VecDeque},
    rc::Rc,
};

use crate::{
    error::{Cause, Underivable},
    graph::{Graph, Id, State, Value},
    samples::{ROUNDS, smallest_parts, varied},
    tracer::{MAX_DEPTH, MAX_VALUES, Stop, Tracer},
};

pub(crate) fn explore(tracer: &mut Tracer) -> Result<(), Underivable> {
    let mut explorer = Explorer { tracer, ready: VecDeque::new(), waiting: HashMap::new(), met: 0 };
    while explorer.met < explorer.tracer.graph.len() {
        let first = explorer.met;
        explorer.build_all()?;
        for node in first..explorer.met {
            for branch in 0..explorer.tracer.graph[node].branches.len() {
                peek_at_fields(explorer.tracer, node, branch);
            }
        }
    }
    spread_doubt(&mut tracer.graph);
    Ok(())
}

struct Explorer<'a> {
    tracer: &'a mut Tracer,
    ready: VecDeque<(Id, usize)>,
    /// The branches to try again once a node has a sample.
    waiting: HashMap<Id, Vec<(Id, usize)>>,
    /// How many nodes have been started on.
    met: usize,
}

impl Explorer<'_> {
    fn build_all(&mut self) -> Result<(), Underivable> {
        loop {
            if let Some((node, branch)) = self.ready.pop_front() {
                self.build(node, branch)?;
            } else if self.met < self.tracer.graph.len() {
                let node = self.met;
                self.met += 1;
                // The first run tells how many branches there are.
                self.build(node, 0)?;
                for branch in 1..self.tracer.graph[node].branches.len() {
                    self.build(node, branch)?;
                }
            } else {
                return Ok(());
            }
        }
    }

    fn build(&mut self, id: Id, branch: usize) -> Result<(), Underivable> {
        let state = search(self.tracer, id, branch)?;
        let node = &mut self.tracer.graph[id];
        // An empty enum has just lost the branch that every node starts with.
        let Some(known) = node.branches.get_mut(branch) else { return Ok(()) };
        match &state {
            State::Built(value) => {
                known.complete = true;
                if node.smallest.as_ref().is_none_or(|smallest| value.size < smallest.size) {
                    node.smallest = Some(value.clone());
                }
                self.ready.extend(self.waiting.remove(&id).unwrap_or_default());
            }
            State::Blocked(part) => self.waiting.entry(*part).or_default().push((id, branch)),
            State::Untried | State::Refused(_) => {}
        }
        known.state = state;
        Ok(())
    }
}

/// Offers samples of a branch until one is accepted.
fn search(tracer: &mut Tracer, node: Id, branch: usize) -> Result<State, Underivable> {
    let mut value = Value::new(branch, Vec::new());
    let mut round = 0;
    loop {
        let why = match offer(tracer, node, &value) {
            Stop::Reached => {
                let mut parts = value.parts.clone();
                let rest = smallest_parts(&tracer.graph, node, branch).into_iter();
                parts.extend(rest.skip(parts.len()));
                return Ok(State::Built(Value::new(branch, parts)));
            }
            Stop::Blocked(part) => return Ok(State::Blocked(part)),
            Stop::SelfDescribing(at, request) => {
                return Err(Underivable::at(&tracer.graph, at, Cause::SelfDescribing(request)));
            }
            Stop::TooLarge if round == 0 => {
                let why = format!("it has over {MAX_VALUES} values or {MAX_DEPTH} levels");
                return Ok(State::Refused(why));
            }
            Stop::Refused(why) => why,
            Stop::TooLarge | Stop::Varies | Stop::Peeked(_) => "it could not be traced".into(),
        };
        let known = tracer.graph[node].branches.get(branch);
        if round == ROUNDS || known.is_none_or(|known| known.parts.is_empty()) {
            return Ok(State::Refused(why));
        }
        tracer.graph[node].validates = true;
        value = varied(&tracer.graph, node, branch, round);
        round += 1;
    }
}

/// Runs the nearest probe that leads to `node`.
fn offer(tracer: &mut Tracer, mut node: Id, goal: &Rc<Value>) -> Stop {
    let mut value = goal.clone();
    loop {
        if let Some((_, probe)) = tracer.graph[node].rust {
            let ended = tracer.run(node, &value, Some(goal.clone()), probe);
            return ended.err().unwrap_or(Stop::Varies);
        }
        let at = tracer.graph[node].found_at.expect("only the root was not found in another node");
        let mut parts = smallest_parts(&tracer.graph, at.node, at.branch);
        parts.truncate(at.part);
        parts.push(value);
        (node, value) = (at.node, Value::new(at.branch, parts));
    }
}

/// Finds the fields of a struct that lie behind one that cannot be built.
fn peek_at_fields(tracer: &mut Tracer, node: Id, branch: usize) {
    let known = &tracer.graph[node].branches[branch];
    let (found, names) = (known.parts.len(), known.fields.len());
    if known.complete || found == 0 || names == 0 {
        return;
    }
    let value = Value::new(branch, Vec::new());
    let mut peek = |field| {
        tracer.peek = Some(field);
        let stop = offer(tracer, node, &value);
        tracer.peek = None;
        if let Stop::Peeked(part) = stop { Some(part) } else { None }
    };
    // Only if the struct takes fields by number does a refusal mean that there are no more.
    if peek(0).is_some() {
        let rest: Vec<_> = (found..names).map_while(peek).collect();
        let known = &mut tracer.graph[node].branches[branch];
        known.parts.extend(rest);
        known.complete = true;
    }
}

fn spread_doubt(graph: &mut Graph) {
    let mut blocked_by = vec![Vec::new(); graph.len()];
    let mut doubtful = Vec::new();
    for (id, node) in graph.iter().enumerate() {
        for branch in &node.branches {
            match branch.state {
                State::Blocked(part) => blocked_by[part].push(id),
                State::Refused(_) => doubtful.push(id),
                State::Untried | State::Built(_) => {}
            }
        }
    }
    while let Some(id) = doubtful.pop() {
        graph[id].doubtful = true;
        doubtful.append(&mut blocked_by[id]);
    }
}
