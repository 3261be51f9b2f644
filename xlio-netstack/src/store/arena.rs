//! Singly linked lists whose nodes are shared by all sockets, so that an idle one holds none.

use std::ops::{Index, IndexMut};

/// No node.
pub(crate) const NIL: u32 = u32::MAX;

pub(crate) struct List {
    pub head: u32,
    pub tail: u32,
}

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self {
            head: NIL,
            tail: NIL,
        }
    }
}

impl List {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NIL
    }
}

struct Node<T> {
    value: T,
    next: u32,
}

pub(crate) struct Arena<T> {
    nodes: Vec<Node<T>>,
    free: u32,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self {
            nodes: Vec::with_capacity(64),
            free: NIL,
        }
    }
}

impl<T: Default> Arena<T> {
    /// The value at `node`, unless that is [`NIL`].
    #[inline]
    pub fn get(&self, node: u32) -> Option<&T> {
        self.nodes.get(node as usize).map(|node| &node.value)
    }

    #[inline]
    pub fn get_mut(&mut self, node: u32) -> Option<&mut T> {
        self.nodes
            .get_mut(node as usize)
            .map(|node| &mut node.value)
    }

    #[inline]
    pub fn next(&self, node: u32) -> u32 {
        self.nodes[node as usize].next
    }

    /// The nodes from `node` to the end of its list.
    #[inline]
    pub fn iter(&self, mut node: u32) -> impl Iterator<Item = (u32, &T)> {
        std::iter::from_fn(move || {
            let found = self.nodes.get(node as usize)?;
            Some((std::mem::replace(&mut node, found.next), &found.value))
        })
    }

    /// Inserts behind `before`, or at the front if that is [`NIL`].
    #[inline]
    pub fn insert(&mut self, list: &mut List, before: u32, value: T) -> u32 {
        if self.free == NIL {
            self.grow();
        }
        let node = self.free;
        let next = std::mem::replace(self.link(list, before), node);
        self.free = std::mem::replace(&mut self.nodes[node as usize], Node { value, next }).next;
        if next == NIL {
            list.tail = node;
        }
        node
    }

    #[inline]
    pub fn push(&mut self, list: &mut List, value: T) -> u32 {
        self.insert(list, list.tail, value)
    }

    /// Removes the node behind `before`, or the first if that is [`NIL`].
    #[inline]
    pub fn remove(&mut self, list: &mut List, before: u32) -> Option<T> {
        let node = *self.link(list, before);
        let found = self.nodes.get_mut(node as usize)?;
        let value = std::mem::take(&mut found.value);
        let next = std::mem::replace(&mut found.next, self.free);
        self.free = node;
        *self.link(list, before) = next;
        if next == NIL {
            list.tail = before;
        }
        Some(value)
    }

    #[inline]
    pub fn pop(&mut self, list: &mut List) -> Option<T> {
        self.remove(list, NIL)
    }

    pub fn append(&mut self, list: &mut List, other: List) {
        if !other.is_empty() {
            *self.link(list, list.tail) = other.head;
            list.tail = other.tail;
        }
    }

    #[inline]
    fn link<'a>(&'a mut self, list: &'a mut List, before: u32) -> &'a mut u32 {
        match self.nodes.get_mut(before as usize) {
            Some(node) if before != NIL => &mut node.next,
            _ => &mut list.head,
        }
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.nodes.len() as u32;
        self.nodes.push(Node {
            value: T::default(),
            next: NIL,
        });
    }
}

impl<T> Index<u32> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, node: u32) -> &T {
        &self.nodes[node as usize].value
    }
}

impl<T> IndexMut<u32> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, node: u32) -> &mut T {
        &mut self.nodes[node as usize].value
    }
}
