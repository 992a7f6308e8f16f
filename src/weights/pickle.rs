//! Reads a pickle into plain data. Nothing is imported or called: a call becomes a node that says what it would have
//! been.
//!
//! Nodes refer to one another by index, so shared and circular structures cost nothing more.

use rillet_base::{Result, bail, error};
use std::collections::HashMap;

pub type Id = usize;

pub enum Node {
    Int(i64),
    Text(String),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    Dict(Vec<(Id, Id)>),
    /// `module.name`
    Global(String),
    Call {
        function: Id,
        arguments: Id,
    },
    Persistent(Id),
    /// Anything that weight files have no use for.
    Other,
}

pub struct Pickle {
    pub nodes: Vec<Node>,
    pub root: Id,
}

struct Machine<'a> {
    input: &'a [u8],
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

pub fn parse(input: &[u8]) -> Result<Pickle> {
    let mut machine = Machine { input, nodes: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    let damaged =
        |machine: &Machine| error!(BadFile, "its pickle is damaged at byte {}", input.len() - machine.input.len());
    loop {
        match machine.take(1).ok_or_else(|| damaged(&machine))?[0] {
            b'.' => {
                return Ok(Pickle {
                    root: machine.stack.pop().ok_or_else(|| damaged(&machine))?,
                    nodes: machine.nodes,
                });
            }
            opcode => match machine.execute(opcode) {
                Some(true) => {}
                Some(false) => {
                    bail!(Unsupported, "its pickle uses the opcode {opcode:#04x}, which torch.save does not write")
                }
                None => return Err(damaged(&machine)),
            },
        }
    }
}

impl<'a> Machine<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.input.split_off(..count)
    }

    fn unsigned(&mut self, bytes: usize) -> Option<usize> {
        Some(self.take(bytes)?.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
    }

    fn counted(&mut self, length_bytes: usize) -> Option<&'a [u8]> {
        let length = self.unsigned(length_bytes)?;
        self.take(length)
    }

    fn line(&mut self) -> Option<String> {
        let length = self.input.iter().position(|byte| *byte == b'\n')?;
        Some(String::from_utf8_lossy(&self.take(length + 1)?[..length]).into_owned())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    /// Adds to the list or dictionary on top of the stack. Items of an unknown object are dropped.
    fn extend(&mut self, items: Vec<Id>) -> Option<()> {
        match &mut self.nodes[*self.stack.last()?] {
            Node::Sequence(list) => list.extend(items),
            Node::Dict(pairs) => pairs.extend(items.chunks_exact(2).map(|pair| (pair[0], pair[1]))),
            _ => {}
        }
        Some(())
    }

    /// Gives whether the opcode is known, or none for damage.
    fn execute(&mut self, opcode: u8) -> Option<bool> {
        match self.value(opcode)? {
            Some(node) => {
                self.stack.push(self.nodes.len());
                self.nodes.push(node);
                Some(true)
            }
            None => self.effect(opcode),
        }
    }

    /// The opcodes that make a node.
    fn value(&mut self, opcode: u8) -> Option<Option<Node>> {
        let text = |bytes| Node::Text(String::from_utf8_lossy(bytes).into_owned());
        Some(Some(match opcode {
            b'K' => Node::Int(self.unsigned(1)? as i64),
            b'M' => Node::Int(self.unsigned(2)? as i64),
            b'J' => Node::Int(i64::from(self.unsigned(4)? as i32)),
            0x8a => match self.counted(1)? {
                [low @ .., high] if low.len() < 8 => Node::Int(
                    low.iter().rev().fold(i64::from(*high as i8), |value, byte| value << 8 | i64::from(*byte)),
                ),
                _ => Node::Other,
            },
            b'U' | 0x8c => text(self.counted(1)?),
            b'T' | b'X' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'N' | 0x88 | 0x89 => Node::Other,
            b'G' => self.take(8).map(|_| Node::Other)?,
            b'C' => self.counted(1).map(|_| Node::Other)?,
            b'B' | 0x8b => self.counted(4).map(|_| Node::Other)?,
            0x8e | 0x96 => self.counted(8).map(|_| Node::Other)?,
            b')' | b']' | 0x8f => Node::Sequence(Vec::new()),
            0x85..=0x87 => Node::Sequence(self.pop(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_to_mark()?),
            b'}' => Node::Dict(Vec::new()),
            b'c' => Node::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.pop(2)?.iter().map(|id| &self.nodes[*id]).collect::<Vec<_>>()[..] {
                // Bounded, since one long string could otherwise be copied without end.
                [Node::Text(module), Node::Text(name)] => Node::Global(format!("{module:.200}.{name:.200}")),
                _ => return None,
            },
            b'R' | 0x81 => {
                let [function, arguments] = self.pop(2)?[..] else { return None };
                match &self.nodes[function] {
                    Node::Global(name) if name == "collections.OrderedDict" => Node::Dict(Vec::new()),
                    _ => Node::Call { function, arguments },
                }
            }
            0x92 => self.pop(3).map(|_| Node::Other)?,
            b'Q' => Node::Persistent(self.stack.pop()?),
            _ => return Some(None),
        }))
    }

    /// The opcodes that change the stack, the memo or a container.
    fn effect(&mut self, opcode: u8) -> Option<bool> {
        match opcode {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' | b'b' => drop(self.pop(1)?),
            b'1' => drop(self.pop_to_mark()?),
            b'a' => self.pop(1).and_then(|items| self.extend(items))?,
            b's' => self.pop(2).and_then(|items| self.extend(items))?,
            b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.extend(items))?,
            b'q' | b'r' | 0x94 => {
                let slot =
                    if opcode == 0x94 { self.memo.len() } else { self.unsigned(if opcode == b'q' { 1 } else { 4 })? };
                self.memo.insert(slot, *self.stack.last()?);
            }
            b'h' | b'j' => {
                let slot = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&slot)?);
            }
            _ => return Some(false),
        }
        Some(true)
    }
}
