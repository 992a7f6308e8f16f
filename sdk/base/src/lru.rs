//! A cache that evicts its least recently used entries.

use ::lru::LruCache;
use std::borrow::Borrow;
use std::hash::Hash;

/// A least-recently-used cache. Each entry has a weight, which is 1 unless given, and the weights never add up to more
/// than the capacity.
pub struct Lru<K, V> {
    entries: LruCache<K, (V, usize)>,
    capacity: usize,
    weight: usize,
}

impl<K: Hash + Eq, V> Lru<K, V> {
    /// An empty cache for `capacity` entries, or for that total weight.
    pub fn new(capacity: usize) -> Self {
        Self { entries: LruCache::unbounded(), capacity, weight: 0 }
    }

    /// The value of `key`, which becomes the most recently used entry. A hit allocates nothing.
    pub fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.entries.get_mut(key).map(|(value, _)| value)
    }

    /// The value of `key`, without counting as a use.
    pub fn peek<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.entries.peek(key).map(|(value, _)| value)
    }

    /// Adds or replaces an entry of weight 1, and gives the number of entries that were evicted for it.
    pub fn insert(&mut self, key: K, value: V) -> usize {
        self.insert_weighted(key, value, 1)
    }

    /// Adds or replaces an entry, and gives the number of entries that were evicted for it. An entry that outweighs the
    /// whole capacity is not stored, and evicts nothing.
    pub fn insert_weighted(&mut self, key: K, value: V, weight: usize) -> usize {
        self.remove(&key);
        let Some(allowed) = self.capacity.checked_sub(weight) else { return 0 };
        let before = self.len();
        while self.weight > allowed {
            self.pop_oldest();
        }
        let evicted = before - self.len();
        self.entries.put(key, (value, weight));
        self.weight += weight;
        evicted
    }

    /// Takes the value of `key` out of the cache.
    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (value, weight) = self.entries.pop(key)?;
        self.weight -= weight;
        Some(value)
    }

    /// Takes the least recently used entry out of the cache.
    pub fn pop_oldest(&mut self) -> Option<(K, V)> {
        let (key, (value, weight)) = self.entries.pop_lru()?;
        self.weight -= weight;
        Some((key, value))
    }

    /// Drops the entries that `keep` refuses. The others keep their order.
    pub fn retain(&mut self, mut keep: impl FnMut(&K, &V) -> bool) {
        for _ in 0..self.len() {
            match self.entries.pop_lru() {
                Some((key, entry)) if keep(&key, &entry.0) => drop(self.entries.put(key, entry)),
                Some((_, (_, weight))) => self.weight -= weight,
                None => {}
            }
        }
    }

    /// Drops every entry.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.weight = 0;
    }

    /// The entries, least recently used first. Looking at them does not count as a use.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().rev().map(|(key, (value, _))| (key, value))
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether the cache has no entry.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::Lru;

    fn keys(cache: &Lru<char, ()>) -> String {
        cache.iter().map(|(key, ())| key).collect()
    }

    #[test]
    fn the_least_recently_used_entries_make_room() {
        let mut cache = Lru::new(6);
        assert_eq!("abc".chars().map(|key| cache.insert_weighted(key, (), 2)).sum::<usize>(), 0);
        assert!(cache.get(&'a').is_some() && cache.peek(&'b').is_some());
        assert_eq!((cache.insert_weighted('d', (), 2), keys(&cache).as_str()), (1, "cad"));
        assert_eq!((cache.insert_weighted('e', (), 7), keys(&cache).as_str()), (0, "cad"));
        assert_eq!((cache.insert_weighted('f', (), 3), keys(&cache).as_str()), (2, "df"));
    }

    #[test]
    fn entries_that_leave_give_their_weight_back() {
        let mut cache = Lru::new(4);
        assert_eq!("abcda".chars().map(|key| cache.insert(key, ())).sum::<usize>(), 0);
        cache.retain(|key, ()| *key != 'c');
        assert_eq!((keys(&cache).as_str(), cache.remove(&'d')), ("bda", Some(())));
        assert_eq!((cache.insert_weighted('e', (), 2), keys(&cache).as_str()), (0, "bae"));
        cache.clear();
        assert_eq!((cache.insert_weighted('f', (), 4), keys(&cache).as_str()), (0, "f"));
    }
}
