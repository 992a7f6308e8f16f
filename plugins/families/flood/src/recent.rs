//! The things that were used last, up to a total size.

use rillet_sdk::lock;
use std::collections::VecDeque;
use std::sync::Mutex;

pub struct Recent<T> {
    /// Each with its size, the latest first.
    items: Mutex<VecDeque<(T, usize)>>,
    room: usize,
}

impl<T: Clone> Recent<T> {
    pub fn new(room: usize) -> Self {
        Self { items: Mutex::default(), room }
    }

    pub fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        let mut items = lock(&self.items);
        let found = items.iter().position(|(item, _)| wanted(item)).and_then(|index| items.remove(index))?;
        items.push_front(found.clone());
        Some(found.0)
    }

    pub fn add(&self, item: T, size: usize) {
        if size > self.room {
            return;
        }
        let (mut items, mut total) = (lock(&self.items), 0);
        items.push_front((item, size));
        items.retain(|(_, size)| {
            total += size;
            total <= self.room
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_make_room() {
        let recent = Recent::new(6);
        "abc".chars().for_each(|item| recent.add(item, 2));
        recent.find(|item| *item == 'a');
        recent.add('d', 2);
        recent.add('e', 7);
        assert_eq!("abcde".chars().filter_map(|wanted| recent.find(|item| *item == wanted)).collect::<String>(), "acd");
    }
}
