/* A timer finer than the event loop's, and the turns of net/poller.py that need no Python. */

/* As os.timerfd_create, which came with Python 3.13. */
static PyObject *open_timer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int descriptor = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

static PyObject *ring_in(int descriptor, double seconds) {
    long long nanos = seconds > 1e-9 ? seconds * 1e9 : 1; /* 0 would stop it. */
    struct itimerspec wait = {.it_value = {nanos / 1000000000, nanos % 1000000000}};
    if (timerfd_settime(descriptor, 0, &wait, NULL) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *set_timer(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor;
    double seconds;
    return PyArg_ParseTuple(args, "id", &descriptor, &seconds) ? ring_in(descriptor, seconds) : NULL;
}

/* The base of Poller, which says what the fields mean. */
typedef struct {
    PyObject_HEAD
    double offset, since, loop_since, turned, next, tick, quiet_until;
    double pause, clock_step, least_for_others, near_alarm;
    char crowded;
} Ticker;

/* What Poller._turn does when it finds nothing but plain tokens. In any other case it calls that. */
static PyObject *ticker_quiet_turn(Ticker *self, PyObject *args) {
    PyObject *selector, *turn;
    int timer;
    if (!PyArg_ParseTuple(args, "OiO", &selector, &timer, &turn)) return NULL;
    if (PyType_GetSlot(Py_TYPE(selector), Py_tp_new) != selector_new) return PyObject_CallNoArgs(turn);
    double now = monotonic(), step = seconds_on(CLOCK_REALTIME) - now - self->offset;
    if (now >= self->quiet_until || now - self->turned > self->pause || fabs(step) >= self->clock_step) {
        return PyObject_CallNoArgs(turn);
    }
    PyObject *left = read_ready((Selector *)selector, self->offset, self->crowded);
    if (!left) return NULL;
    if (PyList_Size(left)) return PyObject_CallFunction(turn, "dN", now, left);
    Py_DECREF(left);
    self->since = self->loop_since = self->turned = now;
    double read = monotonic(), tick = now + self->tick, least = read + self->least_for_others;
    if (tick < least) tick = least;
    self->next = self->quiet_until < tick + self->near_alarm ? self->quiet_until : tick;
    return ring_in(timer, self->next - read);
}

static PyMethodDef ticker_methods[] = {{"_quiet_turn", (PyCFunction)ticker_quiet_turn, METH_VARARGS, NULL}, {0}};
static PyMemberDef ticker_members[] = {
    {"offset", T_DOUBLE, offsetof(Ticker, offset), 0, NULL},
    {"since", T_DOUBLE, offsetof(Ticker, since), 0, NULL},
    {"loop_since", T_DOUBLE, offsetof(Ticker, loop_since), 0, NULL},
    {"_crowded", T_BOOL, offsetof(Ticker, crowded), 0, NULL},
    {"_turned", T_DOUBLE, offsetof(Ticker, turned), 0, NULL},
    {"_next", T_DOUBLE, offsetof(Ticker, next), 0, NULL},
    {"_tick", T_DOUBLE, offsetof(Ticker, tick), 0, NULL},
    {"_quiet_until", T_DOUBLE, offsetof(Ticker, quiet_until), 0, NULL},
    {"_pause", T_DOUBLE, offsetof(Ticker, pause), 0, NULL},
    {"_clock_step", T_DOUBLE, offsetof(Ticker, clock_step), 0, NULL},
    {"_least_for_others", T_DOUBLE, offsetof(Ticker, least_for_others), 0, NULL},
    {"_near_alarm", T_DOUBLE, offsetof(Ticker, near_alarm), 0, NULL},
    {0}};
static PyType_Slot ticker_slots[] = {{Py_tp_methods, ticker_methods}, {Py_tp_members, ticker_members}, {0}};
