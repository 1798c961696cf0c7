/* Memory in which nothing is ordered unless released (rule 11).
 *
 * An access may take effect at any time from when it is issued until its rank's next release. So it
 * stays marked for that long, and a conflicting access by another rank in that time is an error.
 * That catches a missing release. Where a wait is missing, spin tries the two accesses in both
 * orders, and in one of them the read finds the wrong version. */

typedef Region {
    byte version;   /* what was written last */
    byte writing; /* bit r: rank r has a write that it has not released */
    byte reading
};

Region region[REGIONS];
hidden byte each_region;

#define ME (1 << _pid)

inline write(at, value)
{
    assert(((region[at].writing | region[at].reading) & ~ME) == 0); /* overwritten before release */
    region[at].version = value;
    region[at].writing = ME
}

inline read(at, value)
{
    assert(region[at].version == value && (region[at].writing & ~ME) == 0); /* stale */
    region[at].reading = region[at].reading | ME
}

/* Comes before the store of a signal. */
inline release_unless(relaxed)
{
    for (each_region : 0 .. (relaxed -> -1 : REGIONS - 1)) {
        region[each_region].writing = region[each_region].writing & ~ME;
        region[each_region].reading = region[each_region].reading & ~ME
    }
}
