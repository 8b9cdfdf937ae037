//! One run of a type's `Deserialize` on one sample, within limits.

use std::{
    any::{Any, TypeId, type_name},
    collections::HashMap,
    fmt::{self, Display},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    rc::Rc,
};

use serde::{Deserialize, de, ser};

use crate::{
    graph::{Branch, Graph, Id, Node, Place, Value},
    read::Reader,
};

/// Bounds the time for a type whose smallest value doubles with each level of nesting.
pub(crate) const MAX_VALUES: usize = 1 << 21;
/// Bounds the stack.
pub(crate) const MAX_DEPTH: usize = 512;

/// Runs the `Deserialize` of one type, so that it is explored once and apart from its users.
pub(crate) type Probe = fn(Reader<'_>) -> Result<(), Failure>;

#[derive(Default)]
pub(crate) struct Tracer {
    pub graph: Graph,
    known: HashMap<(TypeId, Option<(usize, usize)>), Id>,
    /// The run ends when this has been built.
    goal: Option<Rc<Value>>,
    /// Asks the goal, a struct, only for the type of this field.
    pub peek: Option<usize>,
    /// Kept here and not in the error, which a type may swallow.
    stop: Option<Stop>,
    values: usize,
    depth: usize,
}

/// Why a run ended without a value.
pub(crate) enum Stop {
    Reached,
    Peeked(Id),
    Blocked(Id),
    Refused(String),
    TooLarge,
    Varies,
    SelfDescribing(Id, &'static str),
}

impl Tracer {
    pub(crate) fn node_of<T: Deserialize<'static>>(&mut self, found_at: Option<Place>) -> Id {
        let probe: Probe = |reader| T::deserialize(reader).map(drop);
        self.node((typeid::of::<T>(), None), found_at, Some((type_name::<T>(), probe)))
    }

    /// A part whose type is hidden is told apart by the visitor that reads it.
    pub(crate) fn node_within(&mut self, visitor: TypeId, at: Place) -> Id {
        self.node((visitor, Some((at.branch, at.part))), Some(at), None)
    }

    fn node(
        &mut self,
        key: (TypeId, Option<(usize, usize)>),
        found_at: Option<Place>,
        rust: Option<(&'static str, Probe)>,
    ) -> Id {
        *self.known.entry(key).or_insert_with(|| {
            let branches = vec![Branch::default()];
            self.graph.push(Node { branches, found_at, rust, ..Node::default() });
            self.graph.len() - 1
        })
    }

    pub(crate) fn run<T>(
        &mut self,
        node: Id,
        value: &Value,
        goal: Option<Rc<Value>>,
        read: fn(Reader<'_>) -> Result<T, Failure>,
    ) -> Result<T, Stop> {
        (self.goal, self.values, self.depth) = (goal, 0, 0);
        let result = contain_panic(|| self.enter(node, value, read));
        match self.stop.take() {
            Some(stop) => Err(stop),
            None => result.map_err(|failure| Stop::Refused(failure.why)),
        }
    }

    pub(crate) fn enter<T>(
        &mut self,
        node: Id,
        value: &Value,
        read: impl FnOnce(Reader<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.values += 1;
        if self.stop.is_some() || self.values > MAX_VALUES || self.depth == MAX_DEPTH {
            return Err(self.stop(Stop::TooLarge));
        }
        self.depth += 1;
        let result = read(Reader { tracer: self, node, value });
        self.depth -= 1;
        match result {
            Ok(_) if self.is_goal(value) => Err(self.stop(Stop::Reached)),
            result => result,
        }
    }

    pub(crate) fn is_goal(&self, value: &Value) -> bool {
        self.goal.as_deref().is_some_and(|goal| ptr::eq(goal, value))
    }

    /// The first reason stands.
    pub(crate) fn stop(&mut self, why: Stop) -> Failure {
        self.stop.get_or_insert(why);
        Failure::default()
    }

    pub(crate) fn varies(&mut self, node: Id) -> Failure {
        self.graph[node].varies = true;
        self.stop(Stop::Varies)
    }
}

pub(crate) fn contain_panic<T>(run: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| Err(panicked(&*panic)))
}

fn panicked(panic: &dyn Any) -> Failure {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref().copied()).unwrap_or("no message");
    de::Error::custom(format_args!("it panicked: {message}"))
}

/// The error that serde code sees and makes.
#[derive(Debug, Default)]
pub(crate) struct Failure {
    pub why: String,
    /// A visitor cannot take its fields in order.
    pub refuses_seq: bool,
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)
    }
}

impl std::error::Error for Failure {}

impl de::Error for Failure {
    fn custom<T: Display>(why: T) -> Self {
        Self { why: why.to_string(), refuses_seq: false }
    }

    fn invalid_type(got: de::Unexpected<'_>, wanted: &dyn de::Expected) -> Self {
        let why = format!("invalid type: {got}, expected {wanted}");
        Self { why, refuses_seq: got == de::Unexpected::Seq }
    }
}

impl ser::Error for Failure {
    fn custom<T: Display>(why: T) -> Self {
        de::Error::custom(why)
    }
}
