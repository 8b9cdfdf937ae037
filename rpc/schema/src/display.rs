//! A shape as one short line.

use std::fmt::{self, Display, Write};

use crate::shape::{Form, Item, Shape};

/// Repeated nesting would otherwise take exponential room.
const MAX_LEN: usize = 1000;

/// A type that holds itself is marked `#1=`, and is `#1` within. A long shape is cut short, and
/// ends with its fingerprint.
impl Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line =
            Line { items: &self.items, text: String::new(), open: vec![], marked: vec![] };
        // The first pass finds what to mark.
        let _ = line.item(0);
        line.text.clear();
        line.open.clear();
        match line.item(0) {
            Ok(()) => f.write_str(&line.text),
            Err(fmt::Error) => write!(f, "{}... ({:016x})", line.text, self.fingerprint()),
        }
    }
}

struct Line<'a> {
    items: &'a [Item],
    text: String,
    open: Vec<usize>,
    marked: Vec<usize>,
}

impl Write for Line<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.text.len() + text.len() > MAX_LEN {
            return Err(fmt::Error);
        }
        self.text.write_str(text)
    }
}

impl Line<'_> {
    fn item(&mut self, index: usize) -> fmt::Result {
        let is_open = self.open.contains(&index);
        if is_open && !self.marked.contains(&index) {
            self.marked.push(index);
        }
        match self.marked.iter().position(|&marked| marked == index) {
            Some(mark) if is_open => return write!(self, "#{}", mark + 1),
            Some(mark) => write!(self, "#{}=", mark + 1)?,
            None => {}
        }
        self.open.push(index);
        self.contents(&self.items[index])?;
        self.open.pop();
        Ok(())
    }

    fn contents(&mut self, item: &Item) -> fmt::Result {
        let Item { form, labels, children } = item;
        match form {
            Form::Leaf => self.write_str(&labels[0]),
            Form::Unknown => self.write_str("?"),
            Form::Option => self.list("Option<", &[], children, ">"),
            Form::Seq => self.list("[", &[], children, "]"),
            Form::Tagged => self.list(&format!("{}(", labels[0]), &[], children, ")"),
            Form::Struct => self.list("{", labels, children, "}"),
            Form::Tuple if is_array(children) => {
                self.list("[", &[], &children[..1], &format!("; {}]", children.len()))
            }
            Form::Tuple => self.list("(", &[], children, ")"),
            Form::Enum if children.is_empty() => self.write_str("!"),
            Form::Enum => labels.iter().zip(children).enumerate().try_for_each(|(n, variant)| {
                write!(self, "{}{}", if n == 0 { "" } else { " | " }, variant.0)?;
                self.payload(*variant.1)
            }),
        }
    }

    fn payload(&mut self, index: usize) -> fmt::Result {
        let Item { form, children, .. } = &self.items[index];
        match form {
            Form::Tuple if children.is_empty() => Ok(()),
            Form::Tuple | Form::Struct if !is_array(children) && !self.marked.contains(&index) => {
                self.item(index)
            }
            _ => self.list("(", &[], &[index], ")"),
        }
    }

    fn list(&mut self, open: &str, labels: &[String], of: &[usize], close: &str) -> fmt::Result {
        self.write_str(open)?;
        for (n, &child) in of.iter().enumerate() {
            self.write_str(if n == 0 { "" } else { ", " })?;
            if let Some(label) = labels.get(n) {
                write!(self, "{label}: ")?;
            }
            self.item(child)?;
        }
        self.write_str(close)
    }
}

fn is_array(children: &[usize]) -> bool {
    children.len() > 3 && children.iter().all(|&child| child == children[0])
}
